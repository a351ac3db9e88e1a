#pragma once

#include "kernels/common/points/farthest.h"
#include "kernels/cuda/core/launch.h"
#include "support/aten.h"

namespace torch_knn {

// Each back end's part of farthest_points. `like` is on the work's device.

template <class T>
void sample_on_cpu(const Farthest<T>& work, const at::Tensor& like);

template <class T>
void sample_on_cuda(const Farthest<T>& work, const at::Tensor& like, cuda::Device device);

}  // namespace torch_knn
