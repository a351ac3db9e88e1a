#pragma once

// A query's list of hit masks: how it is opened before the collecting scan, and read after it. A
// warp or a thread block does so together, and brings its own way to find a k-th highest score.

#include "kernels/cuda/exact/fallback.cuh"
#include "kernels/cuda/exact/filter/thresholds.cuh"

namespace torch_knn::cuda {

// Past this many pairs another search is quicker: it shares each row among several queries.
template <class T>
__device__ int64_t pair_budget(const FilterWork<T>& work, const Item& item) {
  constexpr int64_t kMostBeforeRetry = 4096;
  const int64_t share = item.corpus.size / 32;
  return least_pair_budget(pairs_needed(work.search)) +
         (work.retry.rows.rows ? min(share, kMostBeforeRetry) : share);
}

// Leaves a query to the next round, or to the direct search. One thread calls this.
template <class T>
__device__ __noinline__ void hand_on(const FilterWork<T>& work, int64_t index) {
  Slot& slot = work.chunk.slots[index];
  const Item item = work.search.items[slot.item];
  const int64_t row = item.output.begin + slot.offset;
  if (work.retry.reaches) {
    work.retry.reaches[row] =
        Fp16Bounds(work.search, work.corpus.steps).reach(slot, work.chunk.thresholds[index]);
  }
  if (work.retry.rows.rows) {
    work.retry.rows.append(row);
  } else {
    list_for_fallback(work.search, work.fallback, slot.item, slot.offset);
  }
  slot.state = QueryState::Absent;
  work.chunk.thresholds[index] = kNaN<float>;
}

// NaN, which no score reaches, if the slot has no packed query.
template <class T, class KthHighest>
__device__ __forceinline__ float first_threshold(const FilterWork<T>& work, int64_t index,
                                                 KthHighest kth_highest) {
  const Chunk& chunk = work.chunk;
  const Slot slot = chunk.slots[index];
  if (slot.state != QueryState::Packed || work.pilot.has_failed()) return kNaN<float>;
  return threshold_from_score(work, slot,
                              kth_highest(chunk.maxima + index * chunk.maxima_per_slot,
                                          chunk.maxima_per_slot, pairs_needed(work.search)));
}

// One thread calls this.
__device__ inline void open_list(const Chunk& chunk, int64_t index, float threshold) {
  chunk.thresholds[index] = threshold;
  chunk.list_sizes[index] = 0;
  if (!isnan(threshold)) chunk.is_live[index / kBlockSlots].in_phase[0] = true;
}

// The hit masks are measured in rounds. The most promising come first, and their true k-th distance
// then rules out most of the rest.
class Shortlist {
 public:
  // Up to `few` hit masks take one round.
  template <class T, class KthHighest>
  __device__ __forceinline__ Shortlist(const Search<T>& search, const Chunk& chunk, int64_t index,
                                       int few, KthHighest kth_highest)
      : hit_masks_(chunk.hit_masks + index * chunk.list_capacity),
        scores_(chunk.hit_scores + index * chunk.list_capacity),
        size_(chunk.list_sizes[index]),
        low_(size_ <= few ? -kInfinity<float> : kth_highest(scores_, size_, pairs_needed(search))) {
  }

  template <class T>
  __device__ static bool is_complete(const FilterWork<T>& work, int64_t index) {
    return work.chunk.slots[index].state != QueryState::Unpackable &&
           work.chunk.list_sizes[index] <= work.chunk.list_capacity && !work.pilot.has_failed();
  }

  __device__ int size() const { return size_; }

  // It has no bits if it belongs to another round.
  __device__ HitMask operator[](int i) const {
    return scores_[i] >= low_ && scores_[i] <= high_ ? hit_masks_[i] : HitMask{};
  }

  __device__ bool is_last_round() const { return is_last_ || low_ == -kInfinity<float>; }

  __device__ void start_last_round(float threshold) {
    start_round(threshold);
    is_last_ = true;
  }

  // Goes on down to this score.
  __device__ void start_round(float low) {
    high_ = nextafterf(low_, -kInfinity<float>);
    low_ = low;
  }

  __device__ void resize(int size) { size_ = size; }

  __device__ const float* scores() const { return scores_; }

 private:
  const HitMask* hit_masks_;
  const float* scores_;
  int size_;
  float low_;
  float high_ = kInfinity<float>;
  bool is_last_ = false;
};

}  // namespace torch_knn::cuda
