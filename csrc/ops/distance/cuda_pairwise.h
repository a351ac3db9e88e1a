#pragma once

// The CUDA hosts for pairs without indices.

#include <c10/core/TensorOptions.h>

#include "kernels/common/problem.h"

namespace torch_knn {

template <class T>
void measure_pairwise(const Pairs<T>& pairs, T* distances);

template <class T>
void differentiate_pairwise(const PairGradients<T>& work, c10::TensorOptions options);

}  // namespace torch_knn
