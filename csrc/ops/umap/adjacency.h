#pragma once

// Structures that the spectral start and the layout build from a graph. Each owns what its view
// points to. Building may wait for the device.

#include "kernels/common/umap/components.h"
#include "support/parallel_for.h"

namespace torch_knn::umap {

class AdjacencyLists {
 public:
  // Refuses weights that are negative or not finite, on any device.
  AdjacencyLists(const at::Tensor& edge_index, const at::Tensor& weights, int64_t vertices);

  Adjacency view() const { return {starts_.const_data_ptr<int64_t>(), links_.data(), vertices_}; }

 private:
  int64_t vertices_;
  at::Tensor starts_;
  Buffer<Link> links_;
};

class ComponentLists {
 public:
  // The graph is on the device of `like`, and has a vertex.
  ComponentLists(const at::Tensor& like, const Adjacency& graph);

  Components view() const {
    return {members_.const_data_ptr<int64_t>(), starts_.const_data_ptr<int64_t>(),
            of_vertex_.data(), starts_.numel() - 1};
  }

  int64_t count_of_at_least(int64_t size) const;

 private:
  at::Tensor members_;
  at::Tensor starts_;
  Buffer<int32_t> of_vertex_;
};

}  // namespace torch_knn::umap
