#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/common/metric.h"

namespace torch_knn::graph {

// int32 [rows, degree], or fewer columns if there are too few of the distinct float32 rows.
at::Tensor choose_edges(const at::Tensor& rows, int64_t degree, Metric metric, int64_t seed);

}  // namespace torch_knn::graph
