#pragma once

#include <torch_knn/neighbors.h>

namespace torch_knn {

// Unlike at::gather, this keeps only the indices for backward, not the matrix.
inline at::Tensor take_columns(const at::Tensor& values, const at::Tensor& indices,
                               const at::Scalar& fill) {
  return gather_neighbors(values.unsqueeze(-1), indices.unsqueeze(-2), fill)
      .squeeze(-1)
      .squeeze(-2);
}

}  // namespace torch_knn
