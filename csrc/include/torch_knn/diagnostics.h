#pragma once

// For tests, benchmarks and bug reports. Nothing here changes an exact result.

#include <torch_knn/export.h>

#include <cstdint>
#include <string>

namespace torch_knn::diagnostics {

// Sends this thread's exact searches down one path: "direct", "filter", "mma", "wgmma", "spatial",
// "sweep", "stream", "matrix", "int8", "fused", "nearest", "pruned" or "skip". With "auto" they
// choose as usual, and with "" they also stop recording. Returns the previous setting. A recorded
// CUDA search synchronises with the host.
TORCH_KNN_API std::string force_path(const std::string& path);

struct SearchRecord {
  std::string path;
  int64_t redone_queries = 0;  // Those that the CUDA filter left to the direct search.
  double skipped_share = 0;    // Of all pairs, those that it never scanned.
};

// This thread's latest recorded search.
TORCH_KNN_API SearchRecord last_search();

// The path that `knn` would take on a card: "T4", "A100", "RTX 4090", "H100", "B200" or "RTX 5090".
// It needs no GPU.
TORCH_KNN_API std::string planned_path(const std::string& card, int64_t queries, int64_t rows,
                                       int64_t width, int64_t k,
                                       const std::string& metric = "euclidean",
                                       bool is_double = false);

// Makes every GPU plan as that card, and do without what the card lacks, until this is called with
// "".
TORCH_KNN_API void pose_as(const std::string& card);

}  // namespace torch_knn::diagnostics
