#pragma once

#include "kernels/common/points/farthest.h"
#include "kernels/common/problem.h"
#include "kernels/cuda/core/launch.h"

namespace torch_knn::cuda {

// With one share of each item, a block runs all of its steps. With more, a step is a launch, and
// `bests` [2][items][shares] carries the shares' results to the next.
template <class T>
void launch_farthest(const Farthest<T>& work, int shares, Candidate<T>* bests, Device device);

// For a dense batch under sqeuclidean. It writes only the indices that it finds.
template <class T>
void launch_first_within(const Search<T>& search, Device device);

}  // namespace torch_knn::cuda
