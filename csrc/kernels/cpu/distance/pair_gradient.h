#pragma once

#include "kernels/common/pair_grad.h"
#include "kernels/cpu/core/simd.h"

namespace torch_knn::cpu {

template <Term kTerm, class T>
TORCH_KNN_INLINE void add_pair_grad(T* __restrict gradient, PairGrad<T> pair_grad, Metric metric,
                                    const T* own, const T* other, int64_t width) {
  if (!pair_grad.acts(metric)) return;
  const T weight = pair_grad.template weight<kTerm>(metric);
  for (int64_t column = 0; column < width; ++column) {
    gradient[column] +=
        weight * pair_grad.template direction<kTerm>(metric, own[column], other[column]);
  }
}

}  // namespace torch_knn::cpu
