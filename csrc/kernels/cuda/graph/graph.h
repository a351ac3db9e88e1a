#pragma once

#include "kernels/common/graph/forest.h"
#include "kernels/cuda/core/launch.h"

namespace torch_knn::cuda {

void launch_join(const graph::Join& join, Device device);

// Writes a key for each place: its node, and below that the ordered bits of its projection.
void launch_project(const graph::Level& level, int64_t* keys, Device device);

}  // namespace torch_knn::cuda
