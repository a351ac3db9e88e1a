#pragma once

// Sums and maxima over each vertex's edges, in operators that can be traced and differentiated.

#include "support/aten.h"

namespace torch_knn::umap {

// An edge has two sides, one at each end. Values of sides are [2, E].
class Incidence {
 public:
  Incidence(const at::Tensor& edge_index, const c10::SymInt& vertices);

  // [E]: an end is -1 or no vertex.
  at::Tensor is_padding() const { return ends_.eq(0).any(0); }

  // [E]: an end is neither a vertex nor -1. Only CUDA lets that pass.
  const at::Tensor& is_broken() const { return is_broken_; }

  // The sum for each vertex, [vertices]. It takes no atomics, and so repeats.
  at::Tensor sums(const at::Tensor& sides) const;

  // For each side, the value of its vertex.
  at::Tensor at_sides(const at::Tensor& of_vertices, const at::Scalar& fill = 0) const;

  // Weights [E] as sides, each a share of its vertex's heaviest. Padding gets 0.
  at::Tensor held(const at::Tensor& weights) const;

 private:
  c10::SymInt vertices_;
  at::Tensor ends_;  // Counted from 1, with padding at a spare vertex 0.
  at::Tensor is_broken_;
};

// The fuzzy union of each edge's two sides.
inline at::Tensor either_side(const at::Tensor& sides) {
  return sides[0] + sides[1] - sides[0] * sides[1];
}

}  // namespace torch_knn::umap
