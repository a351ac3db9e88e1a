#pragma once

#include "kernels/cuda/core/warp.cuh"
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

template <class T, int kAxes>
__device__ T square_between(const T (&own)[kAxes], const T (&taken)[kAxes]) {
  T square = 0;
#pragma unroll
  for (int axis = 0; axis < kAxes; ++axis) {
    square = add_term<Term::Difference>(square, own[axis], taken[axis]);
  }
  return square;
}

// For a row that is known to be finite.
template <class T, int kAxes>
__device__ void load_point(const TypedRows<T>& rows, int64_t row, T (&values)[kAxes]) {
  rows[row].visit([&](const auto* own) {
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) values[axis] = axis < rows.width ? T(own[axis]) : T(0);
  });
}

// The whole block pads an item whose rows have run out.
template <class T>
__device__ void pad_samples(const Farthest<T>& work, int64_t item, int64_t first_step) {
  for (int64_t step = first_step + threadIdx.x; step < work.samples; step += blockDim.x) {
    work.write(item, step, Candidate<T>::padding());
  }
}

}  // namespace torch_knn::cuda
