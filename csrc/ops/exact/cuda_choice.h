#pragma once

// Which CUDA search takes a request. All give the same result.

#include "kernels/common/problem.h"
#include "kernels/cuda/core/launch.h"
#include "support/search_path.h"

namespace torch_knn {

template <class T>
SearchPath choose_cuda_path(const Search<T>& search, bool is_rough, cuda::Device device);

// Where only the device knows which queries are searched: a filter, or the direct search.
SearchPath choose_subset_path(const Search<float>& search, cuda::Device device);

// Whether a filter puts the rows in clustered order, and skips tiles.
bool skips_tiles(const Search<float>& search);

}  // namespace torch_knn
