#include <cmath>

#include "kernels/common/graph/islands.h"
#include "kernels/common/graph/prune.h"
#include "ops/index/graph/index.h"
#include "ops/kmeans/lloyd.h"
#include "support/parallel_for.h"
#include "tuning/workspace.h"

namespace torch_knn::graph {
namespace {

// Of a row's edges on an island, one in this many is a bridge.
constexpr int64_t kBridgeShare = 4;
// Each bridge goes to one of this many landmarks, so that an island's rows reach many.
constexpr int64_t kBridgeChoices = 16;
constexpr int64_t kRunPairs = tuning::workspace_share(1, 6) / sizeof(int64_t);

// Orders each row's neighbours by their use, and keeps `degree` of them.
at::Tensor most_useful(const at::Tensor& neighbors, int64_t degree) {
  const int64_t length = neighbors.size(1);
  const auto [sorted, ranks] = neighbors.sort(1);
  const at::Tensor detours = at::zeros_like(neighbors);
  parallel_for(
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
  parallel_for(forward, forward.size(0), degree * degree, ReverseEdges{edges});
  parallel_for(forward, forward.size(0), degree * degree, MergeEdges{edges});
  return merged;
}

at::Tensor islands_of(const at::Tensor& edges) {
  const at::Tensor parents = at::arange(edges.size(0), edges.options());
  at::Tensor islands = at::empty_like(parents, at::kLong);
  parallel_for(edges, edges.size(0), 8 * edges.size(1),
               UniteEdges{edges.const_data_ptr<int32_t>(), edges.size(1),
                          parents.mutable_data_ptr<int32_t>()});
  parallel_for(
      edges, edges.size(0), 8,
      FindIslands{parents.mutable_data_ptr<int32_t>(), islands.mutable_data_ptr<int64_t>()});
  return islands;
}

// A spread of the rows, and of the islands however small.
at::Tensor landmarks_of(const at::Tensor& islands, uint64_t key) {
  const at::Tensor all = at::arange(islands.size(0), islands.options());
  const int64_t wanted = std::llround(4 * std::sqrt(islands.size(0)));
  const at::Tensor is_landmark = at::zeros_like(all, at::kBool);
  for (const at::Tensor& pool : {all, all.masked_select(islands.eq(all))}) {
    is_landmark.index_fill_(
        0, draw_rows(pool.unsqueeze(1), std::min(wanted, pool.size(0)), key).view(-1), true);
  }
  return all.masked_select(is_landmark);
}

// Gives the last edges of rows on islands to near landmarks of other islands. A mainland keeps its.
void add_bridges(const at::Tensor& edges, const at::Tensor& rows, std::string_view metric,
                 uint64_t key) {
  const at::Tensor islands = islands_of(edges);
  const at::Tensor sizes = at::zeros_like(islands).index_add_(
      0, islands, at::full(islands.sizes(), 1, islands.options()));
  const at::Tensor stranded =
      sizes.index_select(0, islands).le(rows.size(0) * 3 / 4).nonzero().view(-1);
  if (stranded.numel() == 0) return;
  const at::Tensor landmarks = landmarks_of(islands, key);
  const at::Tensor landmark_rows = rows.index_select(0, landmarks);
  const int64_t bridges = ceil_div(edges.size(1), kBridgeShare);
  const at::Tensor last_edges = edges.slice(1, -bridges);
  for (const at::Tensor& run :
       stranded.split(ceil_div(kRunPairs, bridges * kBridgeChoices + rows.size(1)))) {
    const at::Tensor nearest =
        knn(rows.index_select(0, run), landmark_rows, bridges * kBridgeChoices, metric, 2, {}, {},
            {}, {}, islands.index_select(0, run), islands.index_select(0, landmarks))
            .indices;
    // A row takes every sixteenth, from a start of its own.
    const at::Tensor starts = (run * 40503)
                                  .bitwise_right_shift(12)
                                  .remainder(nearest.ge(0).sum(1).clamp(1, kBridgeChoices));
    const at::Tensor chosen = nearest.gather(
        1, starts.unsqueeze(1) + at::arange(bridges, run.options()) * kBridgeChoices);
    last_edges.index_copy_(0, run,
                           at::where(chosen.ge(0), gather_neighbors(landmarks, chosen).to(at::kInt),
                                     last_edges.index_select(0, run)));
  }
}

}  // namespace

// Under the inner product, too, edges join rows that are near: along those a product can be
// climbed.
at::Tensor choose_edges(const at::Tensor& rows, int64_t degree, Metric metric, int64_t seed) {
  const int64_t others = std::max<int64_t>(rows.size(0) - 1, 0);
  if (others == 0) return at::empty({rows.size(0), 0}, rows.options().dtype(at::kInt));
  const std::string_view nearness = metric == Metric::Cosine ? "cosine" : "sqeuclidean";
  const at::Tensor neighbors = knn_graph(rows, std::min(degree + degree / 2, others), nearness, 2,
                                         {}, {}, {}, false, false, "auto", seed)
                                   .indices.to(at::kInt);
  TORCH_INTERNAL_ASSERT(neighbors.min().item<int32_t>() >= 0);
  at::Tensor edges = with_reverse_edges(most_useful(neighbors, std::min(degree, others)));
  // The best products lie on outlying islands, which are near to no other.
  add_bridges(edges, rows, metric == Metric::InnerProduct ? "inner_product" : nearness, seed);
  return edges;
}

}  // namespace torch_knn::graph
