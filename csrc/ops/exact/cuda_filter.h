#pragma once

#include "kernels/cuda/exact/direct.h"
#include "kernels/cuda/exact/filter/scan.h"

namespace torch_knn {

struct FilterRun {
  bool uses_wgmma;
  bool skips_tiles;
  cuda::FallbackList fallback;  // Gets the queries that the filter cannot serve.
  int64_t* skipped;             // Counts the tiles that blocks of queries skip, unless it is null.
  // For a single item: which rows its places stand for. Null for the rows in order.
  const int64_t* query_subset = nullptr;
  const int64_t* corpus_subset = nullptr;
};

// Searches through the tensor-core filter.
void run_filter(const Search<float>& search, const FilterRun& run, cuda::Device device);

// The same for a rough request: one scan, whose best row is taken on trust.
void run_rough_filter(const Search<float>& search, const FilterRun& run, cuda::Device device);

}  // namespace torch_knn
