#pragma once

// Two ways for a thread block to sort its buffer of distinct candidates.

#include <cub/block/block_merge_sort.cuh>

#include "kernels/cuda/select/block_buffer.cuh"

namespace torch_knn::cuda::block_selection {

// For up to kSortedPerThread a thread. Padding fills the rest of that many places.
template <class T, int kThreads = kMinSelectorThreads>
__device__ __noinline__ void sort_by_merging(int count) {
  if constexpr (kThreads < kMaxSelectorThreads<T>) {
    if (blockDim.x > kThreads) return sort_by_merging<T, 2 * kThreads>(count);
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
  const auto precedes = [](Candidate<T> a, Candidate<T> b) { return a < b; };
  Sort(*reinterpret_cast<typename Sort::TempStorage*>(buffer<T>())).Sort(own, precedes);
  __syncthreads();
#pragma unroll
  for (int j = 0; j < kSortedPerThread; ++j) buffer<T>()[first + j] = own[j];
  __syncthreads();
}

// Equal steps of rank. A later candidate never has an earlier bucket.
template <class T>
struct Buckets {
  T low;
  T per_rank;

  __device__ static int count() { return kBucketsPerThread * blockDim.x; }

  // Follows the buffer. It holds each bucket's size at first, and then its end.
  __device__ static int* table() { return reinterpret_cast<int*>(buffer<T>() + capacity()); }

  __device__ bool is_usable() const { return per_rank > 0 && isfinite(per_rank); }

  __device__ int of(T rank) const {
    return static_cast<int>(fmin(fmax((rank - low) * per_rank, T(0)), T(count() - 1)));
  }
};

template <class T>
__device__ __forceinline__ Buckets<T> fit_buckets(const Candidate<T> (&own)[kHeldPerThread],
                                                  int count) {
  struct Spread {
    T low;
    T high;
    T sum;
  };
  const Spread neutral = {kInfinity<T>, -kInfinity<T>, 0};
  Spread spread = neutral;
#pragma unroll
  for (const Candidate<T> candidate : own) {
    if (candidate.is_padding()) continue;
    spread = {fmin(spread.low, candidate.rank), fmax(spread.high, candidate.rank),
              spread.sum + candidate.rank};
  }
  spread = reduce(spread, neutral, [](Spread given) {
    return Spread{reduce_lanes<kWarp>(given.low, [](T a, T b) { return fmin(a, b); }),
                  reduce_lanes<kWarp>(given.high, [](T a, T b) { return fmax(a, b); }),
                  sum_lanes<kWarp>(given.sum)};
  });
  // The few that are far ahead, such as a query's own row, share the first bucket.
  const T low = fmax(spread.low, spread.high - 8 * (spread.high - spread.sum / count));
  return {low, Buckets<T>::count() / (spread.high - low)};
}

// Puts the first k of `count` in order, or padding where they run out. Each candidate is compared
// only within its bucket. If ranks bunch too much for that, it changes nothing and returns false.
template <class T>
__device__ __noinline__ bool sort_by_buckets(int count, int k) {
  constexpr int kMaxBucketSize = 64;
  int* const table = Buckets<T>::table();
  const auto held = [](int j) -> int { return j * blockDim.x + threadIdx.x; };
  Candidate<T> own[kHeldPerThread];
  const auto load = [&] {
#pragma unroll
    for (int j = 0; j < kHeldPerThread; ++j) {
      own[j] = held(j) < count ? buffer<T>()[held(j)] : Candidate<T>::padding();
    }
  };

  load();
  reinterpret_cast<int4*>(table)[threadIdx.x] = {};
  const Buckets<T> buckets = fit_buckets(own, count);
  if (!buckets.is_usable()) return false;
  int places[kHeldPerThread];
  bool is_crowded = false;
#pragma unroll
  for (int j = 0; j < kHeldPerThread; ++j) {
    places[j] = held(j) < count ? atomicAdd(table + buckets.of(own[j].rank), 1) : 0;
    is_crowded |= places[j] >= kMaxBucketSize;
  }
  if (__syncthreads_or(is_crowded)) return false;

  accumulate(table);
#pragma unroll
  for (int j = 0; j < kHeldPerThread; ++j) {
    if (held(j) < count) buffer<T>()[table[buckets.of(own[j].rank)] - 1 - places[j]] = own[j];
  }
  __syncthreads();

  // Now the lanes of a warp hold the same few buckets.
  load();
#pragma unroll
  for (int j = 0; j < kHeldPerThread; ++j) {
    places[j] = held(j);
    if (held(j) >= count) continue;
    const int bucket = buckets.of(own[j].rank);
    const int begin = bucket == 0 ? 0 : table[bucket - 1];
    const int end = begin < k ? table[bucket] : begin;
    places[j] = begin;
#pragma unroll 2
    for (int i = begin; i < end; ++i) places[j] += buffer<T>()[i] < own[j];
  }
  __syncthreads();
#pragma unroll
  for (int j = 0; j < kHeldPerThread; ++j) {
    if (places[j] < k) buffer<T>()[places[j]] = own[j];
  }
  __syncthreads();
  return true;
}

}  // namespace torch_knn::cuda::block_selection
