#pragma once

// Launchers of portable kernels. A .cu file instantiates them from parallel_for.cuh for each
// kernel.

#include "kernels/cuda/core/launch.h"

namespace torch_knn::cuda {

inline constexpr int kMaxReductionParts = 1024;

template <class Kernel>
void launch_for(const Kernel& kernel, int64_t count, Device device);

template <class Kernel>
void launch_teams(const Kernel& kernel, int64_t count, Device device);

template <class Kernel>
void launch_reduction(const Kernel& kernel, int64_t count, typename Kernel::Total* parts,
                      Device device);

}  // namespace torch_knn::cuda
