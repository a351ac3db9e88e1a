#pragma once

#include "kernels/cuda/exact/direct.h"

namespace torch_knn::cuda {

// Leaves a query to the direct search. One thread calls this.
template <class T>
__device__ void list_for_fallback(const Search<T>& search, const FallbackList& fallback,
                                  int64_t item, int64_t offset) {
  const auto position = static_cast<int64_t>(atomicAdd(fallback.item_sizes + item, 1));
  fallback.query_offsets[search.items.output.span(item).begin + position] = offset;
  if (position % kDirectQueries<T> == 0) {
    fallback.tiles[atomicAdd(fallback.tile_count, 1)] = {item, position};
  }
}

template <class T>
__device__ void list_for_fallback(const Search<T>& search, const FallbackList& fallback,
                                  int64_t output_row) {
  const int64_t item = search.items.output.part_of(output_row);
  list_for_fallback(search, fallback, item, output_row - search.items.output.span(item).begin);
}

}  // namespace torch_knn::cuda
