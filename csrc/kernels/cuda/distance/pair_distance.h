#pragma once

#include "kernels/common/problem.h"
#include "kernels/cuda/core/launch.h"

namespace torch_knn::cuda {

template <class T>
void launch_inverse_norms(const TypedRows<T>& view, T* inverse_norms, Device device);

// Needs no inverse norms: it computes those of the rows that it reads.
template <class T>
void launch_pair_distances(const Pairs<T>& pairs, T* distances, Device device);

}  // namespace torch_knn::cuda
