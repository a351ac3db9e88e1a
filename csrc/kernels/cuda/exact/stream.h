#pragma once

// The search for few queries: the first pass of a selection, which measures its own candidates.

#include "kernels/cuda/select/select.h"

namespace torch_knn::cuda {

// For a dense batch, and k up to a warpful.
template <class T>
void launch_stream_search(const Search<T>& search, const SelectPass<T>& pass, Device device);

}  // namespace torch_knn::cuda
