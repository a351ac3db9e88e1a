#pragma once

#include <ATen/core/Tensor.h>

#include <tuple>
#include <vector>

namespace torch_knn {

using Tensors = std::vector<at::Tensor>;
using TensorPair = std::tuple<at::Tensor, at::Tensor>;

}  // namespace torch_knn
