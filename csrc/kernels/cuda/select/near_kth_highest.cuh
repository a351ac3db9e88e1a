#pragma once

// A thread block finds about the k-th highest of some scores, for any k.

#include "kernels/common/binary_search.h"
#include "kernels/cuda/select/block_buffer.cuh"
#include "kernels/cuda/select/kth_highest.cuh"

namespace torch_knn::cuda {

// A score that k finite ones reach, and few more; -inf if there are fewer. Each pass counts the
// keys of a range in buckets, and goes on with the bucket of the k-th. `table` has room for those.
template <class ScoreAt>
__device__ __noinline__ float near_kth_highest(ScoreAt score_at, int count, int k, int* table) {
  using block_selection::reduce;
  uint32_t low = UINT32_MAX;
  uint32_t high = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    const uint32_t key = key_of(score_at(i));
    low = key > 0 ? min(low, key) : low;
    high = max(high, key);
  }
  const auto least = [](uint32_t value) { return min_lanes(value); };
  low = reduce(low, UINT32_MAX, least);
  high = ~reduce(~high, UINT32_MAX, least);
  if (low > high) return -kInfinity<float>;

  const int buckets = kBucketsPerThread * blockDim.x;
  for (int above = 0;;) {
    const int shift = max(__clz(buckets - 1) - __clz(high - low), 0);
    reinterpret_cast<int4*>(table)[threadIdx.x] = {};
    __syncthreads();
#pragma unroll 8
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      const uint32_t depth = high - key_of(score_at(i));
      if (depth <= high - low) atomicAdd(table + (depth >> shift), 1);
    }
    __syncthreads();
    block_selection::accumulate(table);
    const int bucket = first_where(buckets, [&](int64_t i) { return above + table[i] >= k; });
    const int reaching = above + table[min(bucket, buckets - 1)];
    above += bucket > 0 ? table[bucket - 1] : 0;
    __syncthreads();
    if (reaching < k) return -kInfinity<float>;
    high -= static_cast<uint32_t>(bucket) << shift;
    low = high - min(high - low, (1U << shift) - 1);
    if (shift == 0 || reaching <= k + k / 64) return from_ordered_bits<float>(low);
  }
}

// For a kernel that has no selector, whose table it could borrow.
__device__ inline int* own_bucket_table() {
  __shared__ int4 table[kMaxSelectorThreads<float>];
  return reinterpret_cast<int*>(table);
}

}  // namespace torch_knn::cuda
