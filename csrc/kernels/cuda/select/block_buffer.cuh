#pragma once

// The candidates that a thread block holds in shared memory. The whole block makes each call.

#include "kernels/common/problem.h"
#include "kernels/cuda/core/warp.cuh"
#include "kernels/cuda/select/block_selector.h"

namespace torch_knn::cuda::block_selection {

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

// Turns the sizes of kBucketsPerThread buckets for each thread into ends.
__device__ inline void accumulate(int* table) {
  static_assert(kBucketsPerThread == 4);
  __shared__ int of_warps[kWarp];
  int4& own = reinterpret_cast<int4*>(table)[threadIdx.x];
  const int4 sizes = own;
  int end = count_through_lane(sizes.x + sizes.y + sizes.z + sizes.w);
  if (lane_id() == kWarp - 1) of_warps[threadIdx.x / kWarp] = end;
  __syncthreads();
  end += count_lanes(lane_id() < threadIdx.x / kWarp ? of_warps[lane_id()] : 0);
  own = {end - sizes.w - sizes.z - sizes.y, end - sizes.w - sizes.z, end - sizes.w, end};
  __syncthreads();
}

}  // namespace torch_knn::cuda::block_selection
