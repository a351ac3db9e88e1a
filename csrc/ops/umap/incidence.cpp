#include "ops/umap/incidence.h"

#include <ATen/ops/segment_reduce.h>

#include "ops/gather/gather.h"

namespace torch_knn::umap {

Incidence::Incidence(const at::Tensor& edge_index, const c10::SymInt& vertices)
    : vertices_(vertices),
      ends_(call_valid_indices(edge_index, vertices) + 1),
      is_broken_(ends_.ne(edge_index + 1).any(0)) {}

at::Tensor Incidence::sums(const at::Tensor& sides) const {
  const auto [sorted, order] = ends_.flatten().sort(std::optional<bool>(true), 0, false);
  const at::Tensor offsets =
      at::searchsorted(sorted, at::arange(vertices_ + 1, sorted.options()) + 1);
  return at::segment_reduce(sides.masked_fill(is_padding(), 0).flatten().index_select(0, order),
                            "sum", {}, {}, offsets, 0, /*unsafe=*/true, 0);
}

at::Tensor Incidence::at_sides(const at::Tensor& of_vertices, const at::Scalar& fill) const {
  return gather_neighbors(of_vertices, ends_ - 1, fill);
}

at::Tensor Incidence::held(const at::Tensor& weights) const {
  const at::Tensor both = weights.masked_fill(is_padding(), 0).expand_as(ends_);
  const at::Tensor heaviest = both.new_zeros_symint({vertices_ + 1})
                                  .scatter_reduce(0, ends_.reshape(-1), both.reshape(-1), "amax")
                                  .index_select(0, ends_.reshape(-1))
                                  .view_as(ends_);
  return both / at::where(heaviest.gt(0), heaviest, 1);
}

}  // namespace torch_knn::umap
