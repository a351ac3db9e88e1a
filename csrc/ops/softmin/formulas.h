#pragma once

#include "ops/distance/formulas.h"
#include "ops/softmin/softmin.h"

namespace torch_knn {

// Derivatives of a softmin in ATen operators on whole matrices, which autograd can differentiate
// again. They serve forward mode and higher orders; the first-order backward is fused.
class SoftminFormulas {
 public:
  SoftminFormulas(const SoftminCall& call, const at::Tensor& states);

  // How the softmins change when the four inputs move by these steps.
  at::Tensor slope(const Tensors& steps) const;

  // How the four gradients of sum(upstream * softmins) change when they do.
  Tensors curvature(const at::Tensor& upstream, const Tensors& steps) const;

 private:
  // Of each pair's cost. Warming acts on the weights as a change in the costs would.
  at::Tensor cost_slopes(const Tensors& steps) const;

  const SoftminCall& call_;
  at::Tensor distances_;
  std::unique_ptr<DistanceFormulas> of_distances_;
  at::Tensor is_alive_;  // [..., n, 1]: whether the softmin is finite.
  at::Tensor counts_;    // Whether a pair has a weight.
  at::Tensor log_weights_;
  at::Tensor weights_;
};

}  // namespace torch_knn
