#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros_like.h>

#include "kernels/common/graph/beam.h"
#include "kernels/common/graph/prune.h"
#include "ops/graph/lists.h"
#include "ops/graph_index/index.h"
#include "support/dispatch.h"

namespace torch_knn::graph {
namespace {

// Orders each row's neighbours by their use, and keeps `degree` of them.
at::Tensor most_useful(const at::Tensor& neighbors, int64_t degree) {
  const int64_t length = neighbors.size(1);
  const auto [sorted, ranks] = neighbors.sort(1);
  const at::Tensor detours = at::zeros_like(neighbors);
  for_each(
      neighbors, neighbors.size(0), 8 * length * length,
      CountDetours{neighbors.const_data_ptr<int32_t>(), sorted.const_data_ptr<int32_t>(),
                   ranks.const_data_ptr<int64_t>(), length, detours.mutable_data_ptr<int32_t>()});
  return neighbors.gather(
      1, detours.argsort(/*stable=*/true, 1, /*descending=*/false).slice(1, 0, degree));
}

at::Tensor with_reverse_edges(const at::Tensor& forward) {
  const int64_t degree = forward.size(1);
  const at::Tensor reverse = at::full(forward.sizes(), -1, forward.options().dtype(at::kLong));
  at::Tensor merged = at::empty_like(forward);
  const Edges edges = {forward.const_data_ptr<int32_t>(), degree,
                       static_cast<uint64_t*>(reverse.mutable_data_ptr()),
                       merged.mutable_data_ptr<int32_t>()};
  for_each(forward, forward.size(0), degree * degree, ReverseEdges{edges});
  for_each(forward, forward.size(0), degree * degree, MergeEdges{edges});
  return merged;
}

// Under the inner product, too, edges join rows that are near: along those a product can be
// climbed.
at::Tensor edges_of(const at::Tensor& rows, int64_t degree, Metric metric, int64_t seed) {
  const int64_t others = std::max<int64_t>(rows.size(0) - 1, 0);
  if (others == 0) return at::empty({rows.size(0), 0}, rows.options().dtype(at::kInt));
  const at::Tensor neighbors = knn_graph(rows, std::min(degree + degree / 2, others),
                                         metric == Metric::Cosine ? "cosine" : "sqeuclidean", 2, {},
                                         {}, {}, false, false, "auto", seed)
                                   .indices.to(at::kInt);
  TORCH_INTERNAL_ASSERT(neighbors.min().item<int32_t>() >= 0);
  return with_reverse_edges(most_useful(neighbors, std::min(degree, others)));
}

std::vector<at::Tensor> build(const at::Tensor& x, int64_t degree, std::string_view metric_name,
                              int64_t seed) {
  const EditGuard guard(x.device());
  const Metric metric = parse_index_metric(metric_name);
  check_count("degree", degree, 1);
  const at::Tensor rows = checked_rows(x);
  const at::Tensor edges = edges_of(rows, degree, metric, seed);
  const at::Tensor norms = metric == Metric::Cosine && rows.size(0) > 0
                               ? inverse_norms_of(rows)
                               : at::empty({0}, rows.options());
  const Forest forest =
      Forest::grow(rows.size(0) > 0 ? compared_rows(rows, metric) : rows,
                   at::arange(rows.size(0), edges.options()).repeat({kRoutingTrees, 1}),
                   kRoutingLeafRows, derive_key(seed, 0));
  return Index{metric,
               at::tensor({kIndexFormat, metric_code(metric)}, at::kLong).to(x.device()),
               rows.clone().view(at::kInt),
               norms.view(at::kInt),
               edges,
               forest}
      .tensors();
}

std::vector<at::Tensor> empty_index(int64_t dim, std::string_view metric) {
  check_count("dim", dim, 1);
  return build(at::empty({0, dim}, at::kFloat), 1, metric, 0);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  library.def("graph_index_empty(int dim, str metric='euclidean') -> Tensor[]",
              TORCH_FN(empty_index));
  define_eager<&build>(
      library,
      "graph_index_build(Tensor x, int degree=32, str metric='euclidean', int seed=0) -> Tensor[]");
}

}  // namespace torch_knn::graph
