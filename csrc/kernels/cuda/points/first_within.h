#pragma once

#include "kernels/common/problem.h"
#include "kernels/cuda/core/launch.h"

namespace torch_knn::cuda {

// For a dense batch under sqeuclidean. It writes only the indices that it finds.
template <class T>
void launch_first_within(const Search<T>& search, Device device);

}  // namespace torch_knn::cuda
