#pragma once

#include "ops/umap/arguments.h"

namespace torch_knn::umap {

// A graph without its isolated vertices, the others numbered anew in their order. Making one checks
// the values of the edges, and waits for the device.
class LinkedGraph {
 public:
  LinkedGraph(const at::Tensor& edge_index, const at::Tensor& weights, int64_t vertices);

  const at::Tensor& edge_index() const { return edge_index_; }
  int64_t size() const { return linked_.numel(); }

  // The rows of `all` that belong to its vertices.
  at::Tensor part_of(const at::Tensor& all) const { return all.index_select(0, linked_); }

  // A copy of `all` with those rows replaced.
  at::Tensor with_part(const at::Tensor& all, const at::Tensor& part) const {
    return all.contiguous().index_copy(0, linked_, part);
  }

 private:
  at::Tensor edge_index_;
  at::Tensor linked_;
};

}  // namespace torch_knn::umap
