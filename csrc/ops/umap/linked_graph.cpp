#include "ops/umap/linked_graph.h"

namespace torch_knn::umap {

LinkedGraph::LinkedGraph(const at::Tensor& edge_index, const at::Tensor& weights,
                         int64_t vertices) {
  const EdgeList graph(edge_index, weights, vertices);
  graph.check_values();
  // Place 0 stands for padding.
  const at::Tensor places = graph.edge_index() + 1;
  const at::Tensor is_linked = at::zeros({vertices + 1}, places.options());
  is_linked.index_fill_(0, places.flatten(), 1).narrow(0, 0, 1).zero_();
  edge_index_ = (is_linked.cumsum(0) - 1).take(places);
  linked_ = is_linked.nonzero().flatten() - 1;
}

}  // namespace torch_knn::umap
