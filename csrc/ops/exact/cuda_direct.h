#pragma once

// The searches that measure every pair.

#include "kernels/cuda/exact/direct.h"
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

}  // namespace torch_knn
