#pragma once

// Distances and searches of sparse rows. Compilers cannot trace those, so no private operators
// stand between the public ones and these.

#include "kernels/common/problem.h"
#include "ops/sparse/operands.h"

namespace torch_knn::sparse {

// For indices [n, k] on the rows' device, each -1 or a row of the corpus. Differentiable once.
at::Tensor pair_distances(const Operands& operands, const at::Tensor& indices);

struct Eligibility {
  Labels query;
  Labels corpus;
  bool same_group;
  bool exclude_self;
};

// Indices [n, k], in the order of (distance, index).
at::Tensor choose_neighbors(const Operands& operands, int64_t k, bool largest,
                            const Eligibility& eligible);

}  // namespace torch_knn::sparse
