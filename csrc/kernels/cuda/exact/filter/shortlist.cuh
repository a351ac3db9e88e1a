#pragma once

// A query's list of hit masks: how it is opened before the collecting scan, and read after it. A
// warp or a thread block does so together, and brings its own way to find a k-th highest score.

#include "kernels/cuda/exact/filter/bounds.cuh"
#include "kernels/cuda/exact/filter/rerank.h"

namespace torch_knn::cuda {

template <class KthHighest>
__device__ __forceinline__ void set_threshold(const Search<float>& search,
                                              const PackedCorpus& corpus, const Chunk& chunk,
                                              int64_t index, bool writes, KthHighest kth_highest) {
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
