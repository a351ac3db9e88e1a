#pragma once

#include <memory>

#include "ops/distance/distance.h"

namespace torch_knn {

// Derivatives of distances in ATen operators, which autograd can differentiate again. They serve
// forward mode and higher orders; the first-order backward is fused.
class DistanceFormulas {
 public:
  static std::unique_ptr<DistanceFormulas> of(const at::Tensor& query, const at::Tensor& corpus,
                                              const OptionalTensor& indices,
                                              const at::Tensor& distances, Metric metric);

  virtual ~DistanceFormulas() = default;

  // How the distances change when the inputs move by these steps.
  virtual at::Tensor slope(const at::Tensor& query_step, const at::Tensor& corpus_step) const = 0;

  // How the gradients of sum(upstream * distances) change when the inputs move by these steps.
  virtual TensorPair curvature(const at::Tensor& upstream, const at::Tensor& query_step,
                               const at::Tensor& corpus_step) const = 0;

 protected:
  // Padding, non-finite rows and singular pairs: they have no derivative.
  static at::Tensor dead_pairs(const at::Tensor& distances, Metric metric);
};

}  // namespace torch_knn
