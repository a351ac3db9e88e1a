#pragma once

// How the filter leaves a query to the direct search.

#include "kernels/cuda/exact/filter/rerank.h"

namespace torch_knn::cuda {

// Past this many pairs the direct search is quicker: it shares each row among several queries.
__device__ inline int64_t pair_budget(const Search<float>& search, const Item& item) {
  return 8 * pairs_needed(search) + 256 + item.corpus.size / 32;
}

// One thread calls this.
__device__ inline void list_for_fallback(const FallbackList& fallback, const Slot& slot,
                                         const Item& item) {
  const auto position = static_cast<int64_t>(atomicAdd(fallback.item_sizes + slot.item, 1));
  fallback.query_offsets[item.output.begin + position] = slot.offset;
  if (position % kDirectQueries<float> == 0) {
    fallback.tiles[atomicAdd(fallback.tile_count, 1)] = {slot.item, position};
  }
}

}  // namespace torch_knn::cuda
