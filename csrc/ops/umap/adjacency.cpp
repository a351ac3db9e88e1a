#include "ops/umap/adjacency.h"

#include "ops/umap/arguments.h"
#include "support/batch_layout.h"
#include "support/grouping.h"

namespace torch_knn::umap {
namespace {

constexpr int64_t kCheapItem = 8;
constexpr int64_t kCostlyItem = 200;

}  // namespace

AdjacencyLists::AdjacencyLists(const at::Tensor& edge_index, const at::Tensor& weights,
                               int64_t vertices)
    : vertices_(vertices), links_(weights, edge_index.numel()) {
  const EdgeList graph(edge_index, weights, vertices);
  graph.check_values();
  const int64_t sides = edge_index.numel();
  const Buffer<double> heaviest(weights, 1);
  const at::Tensor owners = at::empty({sides}, weights.options().dtype(at::kInt));
  visit_dtype(graph.weights(), [&]<class T>(T) {
    const Edges<T> edges = graph.view<T>();
    parallel_reduce(weights, edges.count, HeaviestWeight<T>{edges, heaviest.data()});
    parallel_for(weights, sides, kCheapItem,
                 SideOwners<T>{edges, heaviest.data(), owners.mutable_data_ptr<int32_t>()});
    const Grouping by_owner(owners, vertices);
    starts_ = by_owner.offsets;
    parallel_for(weights, sides, kCheapItem,
                 FillLinks<T>{edges, heaviest.data(), data_or_null<int32_t>(owners),
                              data_or_null<int64_t>(by_owner.order), links_.data()});
  });
}

ComponentLists::ComponentLists(const at::Tensor& like, const Adjacency& graph)
    : of_vertex_(like, graph.vertices) {
  const int64_t n = graph.vertices;
  const Buffer<int32_t> parents(like, n);
  const Buffer<int32_t> roots(like, n);
  const Buffer<int64_t> sizes(like, n);
  parallel_for(like, n, kCostlyItem, PlantTrees{graph, parents.data(), sizes.data()});
  parallel_for(like, n, kCostlyItem, JoinTrees{graph, parents.data()});
  parallel_for(like, n, kCheapItem, CountTrees{parents.data(), roots.data(), sizes.data()});

  const at::Tensor keys = at::empty({n}, like.options().dtype(at::kLong));
  parallel_for(like, n, kCheapItem,
               ComponentKeys{roots.data(), sizes.data(), n, keys.mutable_data_ptr<int64_t>()});
  at::Tensor sorted;
  std::tie(sorted, members_) = keys.sort(/*stable=*/std::optional<bool>(true), 0, false);
  const at::Tensor changes = at::empty({n}, keys.options());
  parallel_for(like, n, kCheapItem,
               MarkChanges{sorted.const_data_ptr<int64_t>(), changes.mutable_data_ptr<int64_t>()});
  const at::Tensor numbers = changes.cumsum(0);
  parallel_for(like, n, kCheapItem,
               NumberVertices{members_.const_data_ptr<int64_t>(), numbers.const_data_ptr<int64_t>(),
                              of_vertex_.data()});
  starts_ =
      at::searchsorted(numbers, at::arange(numbers[n - 1].item<int64_t>() + 2, keys.options()));
}

int64_t ComponentLists::count_of_at_least(int64_t size) const {
  const Buffer<int64_t> count(starts_, 1);
  parallel_for(starts_, 1, kCostlyItem, CountLargeComponents{view(), size, count.data()});
  return count.read_first();
}

}  // namespace torch_knn::umap
