#pragma once

// All pairs of float32 rows by matrix products in float64, whose spare digits absorb cancellation.

#include "kernels/common/problem.h"

namespace torch_knn {

bool cpu_products_pay(const Pairs<float>& pairs);

void measure_by_cpu_products(const Pairs<float>& pairs, float* distances);

}  // namespace torch_knn
