#pragma once

#include "kernels/common/problem.h"
#include "kernels/cuda/core/launch.h"

namespace torch_knn::cuda {

// Both gradients in one pass, by atomic additions.
template <class T>
void launch_scatter_gradients(const PairGradients<T>& work, Device device);

// Each pair's row on one side, or -1 for padding.
template <class T>
void launch_pair_owners(const Pairs<T>& pairs, Side side, int64_t* owners, Device device);

// One gradient in a fixed order. `by_owner` cuts `order` into each row's pairs.
template <class T>
void launch_gather_gradient(const PairGradients<T>& work, Side side, Partition by_owner,
                            const int64_t* order, Device device);

}  // namespace torch_knn::cuda
