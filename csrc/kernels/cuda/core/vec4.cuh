#pragma once

// Four consecutive columns of a row: the unit in which kernels read.

#include <cstdint>

#include "kernels/common/problem.h"
#include "kernels/cuda/core/launch.h"

namespace torch_knn::cuda {

template <class T>
struct alignas(16) Piece {
  T values[kPiece];
};

// Whether every piece is whole and can be moved by vector instructions.
template <class T>
__host__ __device__ bool is_aligned(const Matrix<T>& matrix) {
  return matrix.width % kPiece == 0 && reinterpret_cast<uintptr_t>(matrix.values) % 16 == 0;
}

// `column` is within the row. Columns past its end read as zero.
template <class T>
__device__ __forceinline__ Piece<T> load_piece(const T* __restrict__ row, int64_t column,
                                               int64_t width, bool aligned) {
  Piece<T> piece;
  if (aligned) {
#pragma unroll
    for (int i = 0; i < sizeof(piece) / sizeof(uint4); ++i) {
      reinterpret_cast<uint4*>(&piece)[i] = __ldg(reinterpret_cast<const uint4*>(row + column) + i);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      piece.values[i] = column + i < width ? __ldg(row + column + i) : T(0);
    }
  }
  return piece;
}

// Writes as many columns as there is `room` for. An aligned piece is whole.
template <class T>
__device__ __forceinline__ void store_piece(T* target, Piece<T> piece, int64_t room, bool aligned) {
  if (aligned) {
    *reinterpret_cast<Piece<T>*>(target) = piece;
    return;
  }
#pragma unroll
  for (int i = 0; i < kPiece; ++i) {
    if (i < room) target[i] = piece.values[i];
  }
}

}  // namespace torch_knn::cuda
