#pragma once

// Four consecutive columns of a row: the unit in which kernels read.

#include <cstdint>

#include "kernels/common/problem.h"
#include "kernels/cuda/core/launch.h"

namespace torch_knn::cuda {

template <class T>
struct alignas(16) Vec4 {
  T values[kVecSize];
};

// Whether every Vec4 is whole and can be moved by vector instructions.
template <class T>
__host__ __device__ bool is_aligned(const RowsView<T>& view) {
  return view.width % kVecSize == 0 && reinterpret_cast<uintptr_t>(view.values) % 16 == 0;
}

// `column` is within the row. Columns past its end read as zero.
template <class T>
__device__ __forceinline__ Vec4<T> load_vec4(const T* __restrict__ row, int64_t column,
                                             int64_t width, bool aligned) {
  Vec4<T> vec;
  if (aligned) {
#pragma unroll
    for (int i = 0; i < sizeof(vec) / sizeof(uint4); ++i) {
      reinterpret_cast<uint4*>(&vec)[i] = __ldg(reinterpret_cast<const uint4*>(row + column) + i);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      vec.values[i] = column + i < width ? __ldg(row + column + i) : T(0);
    }
  }
  return vec;
}

// Writes as many columns as there is `room` for. An aligned Vec4 is whole.
template <class T>
__device__ __forceinline__ void store_vec4(T* target, Vec4<T> vec, int64_t room, bool aligned) {
  if (aligned) {
    *reinterpret_cast<Vec4<T>*>(target) = vec;
    return;
  }
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) {
    if (i < room) target[i] = vec.values[i];
  }
}

}  // namespace torch_knn::cuda
