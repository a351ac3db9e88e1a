#pragma once

// A query's list of hit masks: how it is opened before the collecting scan, and read after it. A
// warp or a thread block does so together, and brings its own way to find a k-th highest score.

#include "kernels/cuda/exact/filter/bounds.cuh"
#include "kernels/cuda/exact/filter/steps.h"

namespace torch_knn::cuda {

template <class KthHighest>
__device__ __forceinline__ void set_threshold(const FilterWork& work, int64_t index, bool writes,
                                              KthHighest kth_highest) {
  const auto& [search, fallback, corpus, chunk] = work;
  const Slot slot = chunk.slots[index];
  float threshold = kNaN<float>;  // No score reaches it.
  if (slot.state == QueryState::Packed) {
    const float bound = kth_highest(chunk.maxima + index * chunk.maxima_per_slot,
                                    chunk.maxima_per_slot, pairs_needed(search));
    threshold = Bounds(search, corpus.steps).threshold_from_score(slot, bound);
  }
  if (!writes) return;
  chunk.thresholds[index] = threshold;
  chunk.list_sizes[index] = 0;
}

// Past this many pairs the direct search is quicker: it shares each row among several queries.
__device__ inline int64_t pair_budget(const Search<float>& search, const Item& item) {
  return 8 * pairs_needed(search) + 256 + item.corpus.size / 32;
}

// Leaves a query to the direct search. One thread calls this.
__device__ inline void list_for_fallback(const FallbackList& fallback, const Slot& slot,
                                         const Item& item) {
  const auto position = static_cast<int64_t>(atomicAdd(fallback.item_sizes + slot.item, 1));
  fallback.query_offsets[item.output.begin + position] = slot.offset;
  if (position % kDirectQueries<float> == 0) {
    fallback.tiles[atomicAdd(fallback.tile_count, 1)] = {slot.item, position};
  }
}

// The hit masks are measured in two rounds. The most promising come first, and their true k-th
// distance then rules out most of the rest.
class Shortlist {
 public:
  // Up to `few` hit masks take one round.
  template <class KthHighest>
  __device__ __forceinline__ Shortlist(const Search<float>& search, const Chunk& chunk,
                                       int64_t index, int few, KthHighest kth_highest)
      : hit_masks_(chunk.hit_masks + index * chunk.list_capacity),
        scores_(chunk.hit_scores + index * chunk.list_capacity),
        size_(chunk.list_sizes[index]),
        low_(size_ <= few ? -kInfinity<float> : kth_highest(scores_, size_, pairs_needed(search))) {
  }

  __device__ static bool is_complete(const Chunk& chunk, int64_t index) {
    return chunk.slots[index].state != QueryState::Unpackable &&
           chunk.list_sizes[index] <= chunk.list_capacity;
  }

  __device__ int size() const { return size_; }

  // It has no bits if it belongs to another round.
  __device__ HitMask operator[](int i) const {
    return scores_[i] >= low_ && scores_[i] <= high_ ? hit_masks_[i] : HitMask{};
  }

  __device__ bool is_last_round() const {
    return high_ != kInfinity<float> || low_ == -kInfinity<float>;
  }

  __device__ void start_last_round(float threshold) {
    high_ = nextafterf(low_, -kInfinity<float>);
    low_ = threshold;
  }

 private:
  const HitMask* hit_masks_;
  const float* scores_;
  int size_;
  float low_;
  float high_ = kInfinity<float>;
};

}  // namespace torch_knn::cuda
