#pragma once

#include "kernels/cuda/core/warp.cuh"
#include "kernels/cuda/points/point.cuh"
#include "kernels/cuda/points/points.h"

namespace torch_knn::cuda {

// The ranks of one step have one sign of zero, so they compare as their ordered bits do.
template <class T>
__device__ Candidate<T> best_of_warp(Candidate<T> own) {
  const BitsOf<T> bits = ordered_bits(own.rank);
  const BitsOf<T> least = min_lanes(bits);
  return {from_ordered_bits<T>(least),
          min_lanes(bits == least ? own.index : Candidate<T>::kNoIndex)};
}

// Every thread gets the result. Calls alternate between two turns, so that one barrier serves.
template <class T>
__device__ Candidate<T> best_of_block(Candidate<T> own, int& turn) {
  __shared__ Candidate<T> bests[2][kWarp];
  turn ^= 1;
  own = best_of_warp(own);
  if (lane_id() == 0) bests[turn][threadIdx.x / kWarp] = own;
  __syncthreads();
  return best_of_warp(lane_id() < blockDim.x / kWarp ? bests[turn][lane_id()]
                                                     : Candidate<T>::padding());
}

// One item's samples, as indices within it.
class SampleList {
 public:
  template <class T>
  __device__ SampleList(const Farthest<T>& work, int64_t item)
      : indices_(work.indices + work.samples_of(item).begin),
        size_(work.samples_of(item).size),
        base_(work.items.ptr ? work.items.ptr[item] : 0) {}

  __device__ int64_t size() const { return size_; }
  __device__ bool has_first() const { return size_ > 0 && indices_[0] >= 0; }
  __device__ uint32_t read(int64_t step) const { return indices_[step] - base_; }

  // The whole block calls these.

  __device__ void write(int64_t step, uint32_t index) const {
    if (threadIdx.x == 0) indices_[step] = base_ + index;
  }

  __device__ void pad_from(int64_t first) const {
    for (int64_t step = first + threadIdx.x; step < size_; step += blockDim.x) indices_[step] = -1;
  }

 private:
  int64_t* indices_;
  int64_t size_;
  int64_t base_;
};

}  // namespace torch_knn::cuda
