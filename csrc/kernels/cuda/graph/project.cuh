#pragma once

#include "kernels/cuda/distance/measure.cuh"

namespace torch_knn::cuda {

// (x - from) . (to - from), of the rows times their inverse norms. A team passes the same rows.
__device__ __forceinline__ float project(Row<float> x, Row<float> from, Row<float> to,
                                         int64_t width, bool aligned) {
  float sum = 0;
#pragma unroll 4
  for (int64_t column = threadIdx.x % kTeamLanes * kVecSize; column < width;
       column += kTeamLanes * kVecSize) {
    const Vec4<float> own = load_vec4(x, column, width, aligned);
    const Vec4<float> start = load_vec4(from, column, width, aligned);
    const Vec4<float> end = load_vec4(to, column, width, aligned);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      const float origin = start.values[i] * from.inverse_norm;
      sum = fmaf(own.values[i] * x.inverse_norm - origin, end.values[i] * to.inverse_norm - origin,
                 sum);
    }
  }
  return sum_lanes<kTeamLanes>(sum);
}

}  // namespace torch_knn::cuda
