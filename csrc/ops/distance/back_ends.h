#pragma once

// Each back end's part of the distance operators.

#include "kernels/common/problem.h"
#include "support/cuda_context.h"

namespace torch_knn {

template <class T>
void measure_on_cpu(const Pairs<T>& pairs, T* distances);
template <class T>
void differentiate_on_cpu(const PairGradients<T>& work);

// All pairs of float32 rows by matrix products in float64, whose spare digits absorb cancellation.
bool cpu_products_pay(const Pairs<float>& pairs);
void measure_by_cpu_products(const Pairs<float>& pairs, float* distances);

template <class T>
void measure_on_cuda(const Pairs<T>& pairs, T* distances, cuda::Device device);
template <class T>
void differentiate_on_cuda(const PairGradients<T>& work, cuda::Device device);

}  // namespace torch_knn
