#pragma once

// The hosts of the paths that a search can take on CUDA.

#include "kernels/cuda/exact/direct.h"
#include "kernels/cuda/exact/filter/scan.h"
#include "support/cuda_context.h"

namespace torch_knn {

cuda::FallbackList allocate_fallback_list(const Partition& queries, Scratch& scratch);

// Selects as it goes. With a `fallback` that is not null, it takes only those queries.
template <class T>
void run_direct(const Search<T>& search, const cuda::FallbackList& fallback, cuda::Device device);

// For a dense batch. Stores the distances of a run of queries, and then selects from them.
template <class T>
void run_matrix(const Search<T>& search, cuda::Device device);

// For a dense batch of few queries, and k up to a warpful. Warps share out the corpus.
template <class T>
void run_stream(const Search<T>& search);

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
