#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/common/portable.h"
#include "kernels/cuda/core/launch.h"

namespace torch_knn::cuda {

inline constexpr unsigned kAllLanes = 0xffffffffU;

__device__ inline int lane_id() { return threadIdx.x % kWarp; }

__device__ inline int64_t thread_in_grid() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

__device__ inline int64_t threads_in_grid() { return int64_t{gridDim.x} * blockDim.x; }

__device__ inline int64_t warp_in_grid() { return thread_in_grid() / kWarp; }
__device__ inline int64_t warps_in_grid() { return threads_in_grid() / kWarp; }

// For kernels that stride over their work, so that no size exceeds the grid's limit.
inline unsigned blocks_for(int64_t threads, int block_size) {
  return static_cast<unsigned>(std::clamp<int64_t>(ceil_div(threads, block_size), 1, 1 << 24));
}

// How many lanes before this one voted.
__device__ inline int votes_before(unsigned votes) {
  return __popc(votes & ((1U << lane_id()) - 1));
}

// Appends the value of each lane that has one.
template <class Entry, class Value>
__device__ __forceinline__ void push_lanes(Entry* queue, int& size, bool has_one, Value value) {
  const unsigned votes = __ballot_sync(kAllLanes, has_one);
  if (has_one) queue[size + votes_before(votes)] = value;
  size += __popc(votes);
}

// Combines within aligned groups of kLanes lanes; every lane gets the result.
template <int kLanes, class T, class Combine>
__device__ T reduce_lanes(T value, Combine combine) {
#pragma unroll
  for (int offset = kLanes / 2; offset > 0; offset /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, offset));
  }
  return value;
}

template <int kLanes, class T>
__device__ T sum_lanes(T value) {
  return reduce_lanes<kLanes>(value, [](T a, T b) { return a + b; });
}

// Passes over NaN.
template <int kLanes>
__device__ float max_lanes(float value) {
  return reduce_lanes<kLanes>(value, [](float a, float b) { return fmaxf(a, b); });
}

// The least of a whole warp's unsigned values.
template <class Bits>
__device__ Bits min_lanes(Bits value) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(Bits) == sizeof(unsigned)) return __reduce_min_sync(kAllLanes, value);
#endif
  return reduce_lanes<kWarp>(value, [](Bits a, Bits b) { return a < b ? a : b; });
}

// The sum over a whole warp.
__device__ inline int count_lanes(int count) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(kAllLanes, count);
#else
  return sum_lanes<kWarp>(count);
#endif
}

// The sum over this lane and those before it.
__device__ inline int count_through_lane(int count) {
#pragma unroll
  for (int offset = 1; offset < kWarp; offset *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, count, offset);
    if (lane_id() >= offset) count += earlier;
  }
  return count;
}

}  // namespace torch_knn::cuda
