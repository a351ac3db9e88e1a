#pragma once

// Finds an equilibrium, and solves for its derivatives. All of it waits for the device.

#include "ops/umap/arguments.h"

namespace torch_knn::umap {

struct BalanceSettings {
  double a;
  double b;
  double spring;
  double repulsion;  // For each unit of a vertex's weight.
  double tolerance;
  int64_t seed;
};

// The edges are those of a LinkedGraph. Layouts and their steps are contiguous, not empty, and of
// the weights' dtype.
class Balance {
 public:
  Balance(const at::Tensor& edge_index, const at::Tensor& weights, const at::Tensor& layout,
          const BalanceSettings& settings);

  at::Tensor minimum(const at::Tensor& anchor) const;

  // Of the anchor and of the weights.
  TensorPair gradients(const at::Tensor& layout, const at::Tensor& upstream) const;

  at::Tensor tangent(const at::Tensor& layout, const at::Tensor& anchor_step,
                     const at::Tensor& weight_step) const;

 private:
  // Weights as kernels read them.
  struct Loads {
    at::Tensor of_links;
    at::Tensor charges;
  };

  Loads loads_of(const at::Tensor& weights) const;
  double charge_scale() const;
  int64_t vertex_cost() const;

  template <class T>
  auto energy(const Loads& loads) const;

  // The energy's gradient, and each vertex's stiffness.
  void differentiate(const Loads& loads, const at::Tensor& layout, const at::Tensor& anchor,
                     const TensorPair& results) const;

  // The inverse of the Hessian, times `given`.
  at::Tensor solve(const at::Tensor& layout, const at::Tensor& given) const;

  BalanceSettings settings_;
  int64_t vertices_;
  int64_t width_;
  EdgeList graph_;
  at::Tensor starts_;
  at::Tensor neighbors_;
  at::Tensor link_edges_;
  at::Tensor ring_;
  Loads loads_;
};

}  // namespace torch_knn::umap
