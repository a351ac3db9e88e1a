#pragma once

#include "kernels/common/points/farthest.h"
#include "kernels/cuda/core/launch.h"

namespace torch_knn::cuda {

// With one share of each item, a block runs all of its steps. With more, a step is a launch, and
// `bests` [2][items][shares] carries the shares' results to the next.
template <class T>
void launch_farthest(const Farthest<T>& work, int shares, Candidate<T>* bests, Device device);

}  // namespace torch_knn::cuda
