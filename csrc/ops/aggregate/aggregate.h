#pragma once

// The private operators behind aggregate_neighbors. The sum over pairs and columns of
// weight * row's value * query's value is linear in each of its three factors. Each operator is its
// derivative in one of them, so the derivatives of any one are the other two.

#include "support/checks.h"

namespace torch_knn {

// Values [parts, m, c] and indices [parts, n, k] give [parts, n, c]. Weights have the shape of the
// indices and the working dtype. With choices [parts, n, c], a column takes only that neighbour.
at::Tensor call_sum_neighbors(const at::Tensor& values, const at::Tensor& indices,
                              const OptionalTensor& weights, const OptionalTensor& choices);

// Its transpose: [parts, n, c] gives [parts, rows, c].
at::Tensor call_sum_choosers(const at::Tensor& of_queries, const at::Tensor& indices,
                             const OptionalTensor& weights, const OptionalTensor& choices,
                             c10::SymInt rows);

// The Autograd kernels.
decltype(call_sum_neighbors) sum_neighbors_autograd;
decltype(call_sum_choosers) sum_choosers_autograd;
at::Tensor dot_neighbors_autograd(const at::Tensor& values, const at::Tensor& indices,
                                  const at::Tensor& of_queries, const OptionalTensor& choices);
at::Tensor average_neighbors_autograd(const at::Tensor& values, const at::Tensor& indices,
                                      const OptionalTensor& weights);
TensorPair choose_neighbors_autograd(const at::Tensor& values, const at::Tensor& indices,
                                     const OptionalTensor& weights, bool largest);

inline at::ScalarType sum_dtype(const at::Tensor& values) {
  return values.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

bool can_aggregate(at::ScalarType dtype);

void check_aggregated(Named values);

}  // namespace torch_knn
