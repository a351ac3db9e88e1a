#pragma once

#include "ops/distance/formulas.h"

namespace torch_knn {

// All pairs of float32 rows by matrix products in float64, whose spare digits absorb cancellation.
// That takes n x m values, where a row for each pair would take n x m x d.
class ProductFormulas : public DistanceFormulas {
 public:
  static bool serve(const OptionalTensor& indices, const at::Tensor& distances, Metric metric);

  ProductFormulas(const at::Tensor& query, const at::Tensor& corpus, const at::Tensor& distances,
                  Metric metric);

  at::Tensor slope(const at::Tensor& query_step, const at::Tensor& corpus_step) const override;

  TensorPair curvature(const at::Tensor& upstream, const at::Tensor& query_step,
                       const at::Tensor& corpus_step) const override;

 private:
  // Each pair's difference, times its change.
  at::Tensor stretches(const at::Tensor& dq, const at::Tensor& dx) const;

  Metric metric_;
  at::Tensor query_is_finite_;
  at::Tensor corpus_is_finite_;
  // In float64, and zero where they were not finite.
  at::Tensor query_;
  at::Tensor corpus_;
  at::Tensor dead_;
  at::Tensor inverse_lengths_;  // Under the Euclidean metric.
};

}  // namespace torch_knn
