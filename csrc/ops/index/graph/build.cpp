#include "kernels/common/graph/islands.h"
#include "kernels/common/index/graph/beam.h"
#include "ops/distance/operands.h"
#include "ops/index/graph/index.h"
#include "ops/kmeans/lloyd.h"
#include "support/dispatch.h"
#include "support/parallel_for.h"

namespace torch_knn::graph {
namespace {

// Copies of a row would fill its edges and any beam that met it, so only the first is in the graph.
struct Copies {
  at::Tensor firsts;
  at::Tensor next;  // Each row's next copy, or 0.

  explicit Copies(const at::Tensor& rows) {
    const int64_t count = rows.size(0);
    const at::Tensor hashes = at::empty({count}, rows.options().dtype(at::kLong));
    const at::Tensor is_copy = at::empty_like(hashes, at::kBool);
    parallel_for(
        rows, count, 4 * rows.size(1),
        HashRows{rows.const_data_ptr<float>(), rows.size(1), hashes.mutable_data_ptr<int64_t>()});
    const at::Tensor order = hashes.argsort(/*stable=*/true, 0, /*descending=*/false);
    parallel_for(rows, count, 32,
                 MarkCopies{rows.const_data_ptr<float>(), rows.size(1),
                            order.const_data_ptr<int64_t>(), is_copy.mutable_data_ptr<bool>()});
    firsts = std::get<0>(order.masked_select(is_copy.logical_not()).sort());
    next = at::empty_like(order).index_copy_(0, order, (order * is_copy).roll(-1)).to(at::kInt);
  }
};

std::vector<at::Tensor> build(const at::Tensor& x, int64_t degree, std::string_view metric_name,
                              int64_t seed, double recall) {
  const EditGuard guard(x.device());
  const Metric metric = parse_index_metric(metric_name);
  check_count("degree", degree, 1, kMaxSetting);
  const Header header = {.metric = metric_code(metric), .recall = checked_recall(recall)};
  const at::Tensor rows = checked_rows(x);
  const Copies copies(rows);
  const at::Tensor firsts = copies.firsts.to(at::kInt);
  const at::Tensor among_firsts = choose_edges(
      firsts.size(0) == rows.size(0) ? rows : rows.index_select(0, firsts), degree, metric, seed);
  const at::Tensor edges = at::zeros({rows.size(0), among_firsts.size(1)}, firsts.options());
  edges.index_copy_(0, copies.firsts,
                    firsts.index_select(0, among_firsts.view(-1)).view_as(among_firsts));

  const bool has_norms = routes_by_angle(metric) && rows.size(0) > 0;
  const at::Tensor norms = has_norms ? inverse_norms_of(rows) : at::empty({0}, rows.options());
  const Forest forest =
      Forest::grow(has_norms ? unit_rows(rows) : rows, firsts.repeat({kRoutingTrees, 1}),
                   kRoutingLeafRows, derive_key(seed, 0));
  const Index index = {metric,
                       at::empty({0}, rows.options().dtype(at::kLong)),
                       rows.clone().view(at::kInt),
                       norms.view(at::kInt),
                       copies.next,
                       edges,
                       forest};
  return calibrated(index, header).tensors();
}

std::vector<at::Tensor> empty_index(int64_t dim, std::string_view metric) {
  check_count("dim", dim, 1);
  return build(at::empty({0, dim}, at::kFloat), 1, metric, 0, kDefaultRecall);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  library.def("graph_index_empty(int dim, str metric='euclidean') -> Tensor[]",
              TORCH_FN(empty_index));
  define_eager<&build>(
      library,
      "graph_index_build(Tensor x, int degree=32, str metric='euclidean', int seed=0, "
      "float recall=0.95) -> Tensor[]");
}

}  // namespace torch_knn::graph
