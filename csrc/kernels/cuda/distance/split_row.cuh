#pragma once

// How a row is centred and scaled before it is split into two fp16 halves.

#include "kernels/common/distance/centres.h"
#include "kernels/cuda/distance/pairwise.h"
#include "kernels/cuda/tile/pack.cuh"

namespace torch_knn::cuda {

template <int kLanes>
__device__ __forceinline__ SplitRow measure_for_split(const RowSource<float>& source, int columns) {
  float largest = 0;
  double square = 0;
  source.for_each_cell<kLanes>(columns / kCellColumns, [&](int, const auto& given) {
#pragma unroll
    for (int i = 0; i < kCellColumns; ++i) {
      const float value = given.value(i) * source.row.inverse_norm - given.centre(i);
      largest = fmaxf(largest, fabsf(value));
      square = fma(double{value}, double{value}, square);
    }
  });
  largest = max_lanes<kLanes>(largest);
  square = sum_lanes<kLanes>(square);
  const bool is_usable = can_multiply(square) && source.row.inverse_norm != 0;
  // The largest value lands in [2^13, 2^14), so the low halves keep their digits too.
  const int exponent = is_usable && largest > 0 ? ilogbf(largest) - 13 : 0;
  return {is_usable ? static_cast<float>(square) : kNaN<float>, ldexpf(1, exponent)};
}

// The conversion for pack_row.
__device__ __forceinline__ auto scaled_for_split(const RowSource<float>& source, SplitRow row) {
  return [inverse_norm = source.row.inverse_norm, is_usable = !isnan(row.square),
          scale = 1 / row.unit](float value, float centre) {
    return is_usable ? (value * inverse_norm - centre) * scale : 0;
  };
}

}  // namespace torch_knn::cuda
