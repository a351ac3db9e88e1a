#pragma once

// A row of few columns, in registers.

#include "kernels/common/metric.h"
#include "kernels/common/rows.h"

namespace torch_knn::cuda {

// The rows are of the working type. Columns past the width become 0.
template <class T, int kAxes>
__device__ void load_point(const TypedRows<T>& rows, int64_t row, T (&values)[kAxes]) {
  const int width = rows.width;
  const T* own = static_cast<const T*>(rows.data) + row * width;
#pragma unroll
  for (int axis = 0; axis < kAxes; ++axis) values[axis] = axis < width ? own[axis] : T(0);
}

// In the distance function's own order.
template <class T, int kAxes>
__device__ T square_between(const T (&own)[kAxes], const T (&taken)[kAxes]) {
  T square = 0;
#pragma unroll
  for (int axis = 0; axis < kAxes; ++axis) {
    square = add_term<Term::Difference>(square, own[axis], taken[axis]);
  }
  return square;
}

}  // namespace torch_knn::cuda
