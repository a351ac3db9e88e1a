#pragma once

// Keeps the first k of a stream of distinct candidates, where k is too large for one warp to do so
// quickly. A whole thread block makes each call together. A full buffer is cut at a pivot, and only
// the result is sorted.

#include "kernels/cuda/select/block_sort.cuh"

namespace torch_knn::cuda {
namespace block_selection {

// Stores the candidates that are marked in `pending` and precede the limit. Returns the marks of
// those that found no room.
template <int kCount, class T>
__device__ __forceinline__ unsigned append(const Candidate<T> (&own)[kCount], unsigned pending,
                                           Candidate<T> limit) {
#pragma unroll
  for (int j = 0; j < kCount; ++j) pending &= ~(unsigned(!(own[j] < limit)) << j);
  if (pending == 0) return 0;
  int place = atomicAdd(&taken(), __popc(pending));
#pragma unroll
  for (int j = 0; j < kCount; ++j) {
    if ((pending >> j & 1) == 0 || place >= capacity()) continue;
    buffer<T>()[place++] = own[j];
    pending ^= 1U << j;
  }
  return pending;
}

// Of `count` candidates, which are at least k, keeps the first k to `most`. Returns a pivot that
// they precede and the others do not.
template <class T>
__device__ __noinline__ Candidate<T> cut(int count, int k, int most) {
  using Bits = BitsOf<T>;
  constexpr uint32_t kNoIndex = Candidate<T>::kNoIndex;
  Candidate<T> own[kHeldPerThread];
  Bits lowest = kLargest<Bits>;
  Bits highest = 0;
#pragma unroll
  for (int j = 0; j < kHeldPerThread; ++j) {
    const int i = j * blockDim.x + threadIdx.x;
    own[j] = i < count ? buffer<T>()[i] : Candidate<T>::padding();
    if (i >= count) continue;
    lowest = min(lowest, ordered_bits(own[j].rank));
    highest = max(highest, ordered_bits(own[j].rank));
  }
  const auto least = [](Bits value) { return min_lanes(value); };
  lowest = reduce(lowest, kLargest<Bits>, least);
  highest = ~reduce(Bits(~highest), kLargest<Bits>, least);

  int kept = count;
  const auto bisect = [&](auto low, auto high, auto pivot_at) {
    while (low < high && kept > most) {
      const auto middle = low + (high - low) / 2;
      const Candidate<T> pivot = pivot_at(middle);
      int before = 0;
#pragma unroll
      for (const Candidate<T> candidate : own) before += candidate < pivot;
      before = reduce(before, 0, [](int value) { return count_lanes(value); });
      if (before < k) {
        low = middle + 1;
      } else {
        high = middle;
        kept = before;
      }
    }
    return pivot_at(high);
  };
  const T rank = bisect(lowest, highest, [](Bits bits) {
                   return Candidate<T>{from_ordered_bits<T>(bits), kNoIndex};
                 }).rank;
  // Only ties at that rank can leave too many.
  const Candidate<T> pivot =
      bisect(0U, kNoIndex, [&](uint32_t index) { return Candidate<T>{rank, index}; });
  clear();
  append(own, (1U << kHeldPerThread) - 1, pivot);
  __syncthreads();
  return pivot;
}

}  // namespace block_selection

// A block has one at a time.
template <class T>
class BlockSelector {
 public:
  // The k best precede it. It is padding while fewer are known.
  Candidate<T> limit = Candidate<T>::padding();

  __device__ explicit BlockSelector(int k) : k_(k) { block_selection::clear(); }

  template <int kCount>
  __device__ __forceinline__ void offer(const Candidate<T> (&own)[kCount]) {
    const int capacity = block_selection::capacity();
    unsigned pending = (1U << kCount) - 1;
    while (__syncthreads_or(pending = block_selection::append(own, pending, limit))) {
      limit = block_selection::cut<T>(capacity, k_, k_ + (capacity - k_) / 16);
    }
  }

  // Offers candidate_at(i) for the split's share of the places below `count`.
  template <class CandidateAt>
  __device__ __forceinline__ void offer_each(int64_t count, CandidateAt candidate_at,
                                             int64_t split = 0, int64_t splits = 1) {
    const int run = block_selection::capacity();
    for (int64_t first = split * run; first < count; first += splits * run) {
      Candidate<T> loaded[kHeldPerThread];
#pragma unroll
      for (int j = 0; j < kHeldPerThread; ++j) {
        const int64_t i = first + j * blockDim.x + threadIdx.x;
        loaded[j] = i < count ? candidate_at(i) : Candidate<T>::padding();
      }
      offer(loaded);
    }
  }

  // Brings the limit close to the k-th best.
  __device__ void tighten() {
    const int count = block_selection::size();
    if (count >= k_) limit = block_selection::cut<T>(count, k_, k_ + k_ / 64);
  }

  // After the last offer.
  __device__ void settle() {
    const int most = kSortedPerThread * blockDim.x;
    const int count = block_selection::size();
    if (block_selection::sort_by_buckets<T>(count, k_)) return;
    if (count > most) block_selection::cut<T>(count, k_, most);
    block_selection::sort_by_merging<T>(block_selection::size());
  }

  // Valid once settled.
  __device__ Candidate<T> operator[](int64_t place) const {
    return place < k_ ? block_selection::buffer<T>()[place] : Candidate<T>::padding();
  }

 private:
  int k_;
};

}  // namespace torch_knn::cuda
