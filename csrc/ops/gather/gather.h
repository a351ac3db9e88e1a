#pragma once

#include "support/aten.h"

namespace torch_knn {

// _valid_indices: int64 indices, each -1 or below `rows`.
at::Tensor call_valid_indices(const at::Tensor& indices, c10::SymInt rows);

// Indices [..., n, k], all valid, as rows of values [..., m, c] with its batch flattened away.
at::Tensor flat_rows(const at::Tensor& values, const at::Tensor& indices);

// The rows that flat_rows names, as [..., n, k, c], and `fill` where `missing` [..., n, k] is set.
at::Tensor gather_rows(const at::Tensor& values, const at::Tensor& rows, const at::Tensor& missing,
                       const at::Scalar& fill);

// The transpose of gather_rows: sums [..., n, k, c] into the shape of `values`.
at::Tensor scatter_rows(const at::Tensor& values, const at::Tensor& rows,
                        const at::Tensor& addends);

// Unlike at::gather, this keeps only the indices for backward, not the matrix.
inline at::Tensor take_columns(const at::Tensor& values, const at::Tensor& indices,
                               const at::Scalar& fill) {
  return gather_neighbors(values.unsqueeze(-1), indices.unsqueeze(-2), fill)
      .squeeze(-1)
      .squeeze(-2);
}

}  // namespace torch_knn
