#pragma once

#include "kernels/common/metric.h"

namespace torch_knn::cuda {

// Whether the query is equally far from every finite row, so that the first ones are its
// neighbours. Padding makes such queries common.
template <class T>
__device__ __noinline__ bool ties_with_all(Metric::Kind metric, TypedRow<T> query, int64_t width) {
  if (metric != Metric::InnerProduct) return metric == Metric::Cosine && query.inverse_norm == 0;
  for (int64_t column = 0; column < width; ++column) {
    if (query[column] != 0) return false;
  }
  return true;
}

}  // namespace torch_knn::cuda
