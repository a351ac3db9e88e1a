#pragma once

#include "ops/distance/distance.h"

namespace torch_knn {

// Derivatives of neighbour distances in ATen operators, which autograd can differentiate again.
// They serve forward mode and higher orders; the first-order backward is fused.
class PairFormulas {
 public:
  PairFormulas(const at::Tensor& query, const at::Tensor& corpus, const OptionalTensor& indices,
               const at::Tensor& distances, Metric metric);

  // How the distances change when the inputs move by these steps.
  at::Tensor slope(const at::Tensor& query_step, const at::Tensor& corpus_step) const;

  // How the gradients of sum(upstream * distances) change when the inputs move by these steps.
  TensorPair curvature(const at::Tensor& upstream, const at::Tensor& query_step,
                       const at::Tensor& corpus_step) const;

 private:
  // A row for each pair, as [..., n, k, d]. Rows of dead pairs are zero.
  TensorPair per_pair(const at::Tensor& query, const at::Tensor& corpus) const;

  TensorPair pair_curvature(const at::Tensor& query_step, const at::Tensor& corpus_step) const;

  Metric metric_;
  at::Tensor query_;
  at::Tensor corpus_;
  at::Tensor rows_;
  at::Tensor dead_;  // Padding, non-finite rows and singular pairs: they have no derivative.
};

}  // namespace torch_knn
