#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/common/problem.h"

namespace torch_knn {

// Orders of the rows of a search of one item, in which near rows mostly lie together.
struct ClusteredOrders {
  at::Tensor query;
  at::Tensor corpus;
};

ClusteredOrders order_by_cluster(const Search<float>& search);

}  // namespace torch_knn
