#pragma once

// For tests, benchmarks and bug reports. Nothing here changes a result.

#include <torch_knn/export.h>

#include <cstdint>
#include <string>

namespace torch_knn::diagnostics {

// Sends this thread's exact searches down one path: "direct", "filter", "mma", "wgmma", "spatial",
// "sweep", "stream", "matrix" or "skip". With "auto" they choose as usual, and with "" they also
// stop recording. Returns the previous setting. A recorded CUDA search synchronises with the host.
TORCH_KNN_API std::string force_path(const std::string& path);

struct SearchRecord {
  std::string path;
  int64_t redone_queries = 0;  // Those that the CUDA filter left to the direct search.
  double skipped_share = 0;    // Of all pairs, those that it never scanned.
};

// This thread's latest recorded search.
TORCH_KNN_API SearchRecord last_search();

}  // namespace torch_knn::diagnostics
