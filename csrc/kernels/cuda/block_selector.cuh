#pragma once

// Keeps the first k of a stream of distinct candidates, where k is too large for one warp to do so
// quickly. A whole thread block makes each call together. A full buffer is cut at a pivot, and only
// the result is sorted.

#include <cub/block/block_merge_sort.cuh>

#include "kernels/common/problem.h"
#include "kernels/cuda/block_selector.h"
#include "kernels/cuda/warp.cuh"

namespace torch_knn::cuda {
namespace block_selection {

template <class T>
__device__ Candidate<T>* buffer() {
  extern __shared__ __align__(16) char selector_memory[];
  return reinterpret_cast<Candidate<T>*>(selector_memory);
}

// The places that were asked for, which may be more than there are.
__device__ inline int& taken() {
  __shared__ int count;
  return count;
}

__device__ inline int capacity() { return kHeldPerThread * blockDim.x; }

__device__ inline void clear() {
  __syncthreads();
  if (threadIdx.x == 0) taken() = 0;
  __syncthreads();
}

__device__ inline int size() {
  const int count = min(taken(), capacity());
  __syncthreads();
  return count;
}

// `over_lanes` combines a warp's values, and `neutral` changes no result.
template <class Value, class OverLanes>
__device__ Value reduce(Value value, Value neutral, OverLanes over_lanes) {
  __shared__ Value of_warps[kWarp];
  value = over_lanes(value);
  if (lane_id() == 0) of_warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = lane_id() < blockDim.x / kWarp ? of_warps[lane_id()] : neutral;
  __syncthreads();
  return over_lanes(value);
}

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

template <class T, int kThreads = kMinSelectorThreads>
__device__ __noinline__ void sort(int count) {
  if constexpr (kThreads < kMaxSelectorThreads<T>) {
    if (blockDim.x > kThreads) return sort<T, 2 * kThreads>(count);
  }
  using Sort = cub::BlockMergeSort<Candidate<T>, kThreads, kSortedPerThread>;
  static_assert(sizeof(typename Sort::TempStorage) <=
                sizeof(Candidate<T>) * kHeldPerThread * kThreads);
  const int first = threadIdx.x * kSortedPerThread;
  Candidate<T> own[kSortedPerThread];
#pragma unroll
  for (int j = 0; j < kSortedPerThread; ++j) {
    own[j] = first + j < count ? buffer<T>()[first + j] : Candidate<T>::padding();
  }
  __syncthreads();
  // Candidate's order without its branches, at which the lanes of a merge would part.
  const auto precedes = [](Candidate<T> a, Candidate<T> b) -> bool {
    return (a.rank < b.rank) | ((a.rank == b.rank) & (a.index < b.index));
  };
  Sort(*reinterpret_cast<typename Sort::TempStorage*>(buffer<T>())).Sort(own, precedes);
  __syncthreads();
#pragma unroll
  for (int j = 0; j < kSortedPerThread; ++j) buffer<T>()[first + j] = own[j];
  __syncthreads();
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
    if (count > most) block_selection::cut<T>(count, k_, most);
    block_selection::sort<T>(block_selection::size());
  }

  // Valid once settled.
  __device__ Candidate<T> operator[](int64_t place) const {
    return place < k_ ? block_selection::buffer<T>()[place] : Candidate<T>::padding();
  }

 private:
  int k_;
};

}  // namespace torch_knn::cuda
