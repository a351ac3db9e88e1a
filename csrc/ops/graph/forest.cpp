#include "ops/graph/forest.h"

#include <bit>

#include "kernels/cpu/graph/graph.h"
#include "kernels/cuda/graph/graph.h"
#include "support/parallel_for.h"

namespace torch_knn::graph {
namespace {

// Both put each node's lesser half first, with ties in a fixed order, and set its threshold.

void split_on_cpu(const Level& level, uint64_t* keys) {
  constexpr int64_t kAhead = 4;
  const Trees& trees = level.trees;
  const int64_t count = trees.count * trees.rows;
  parallel_rows(count, level.width, [&](Span places) {
    int64_t node = places.begin / trees.rows * level.width_in_nodes() +
                   trees.node_of(level.level, places.begin % trees.rows);
    for (int64_t place = places.begin; place < places.begin + places.size; ++node) {
      const Split split = level.split(node);
      const Span span = level.span(node);
      for (; place < std::min(span.begin + span.size, places.begin + places.size); ++place) {
        cpu::prefetch_row(level.row(trees.orders[std::min(place + kAhead, count - 1)]).values,
                          level.width);
        const int32_t row = trees.orders[place];
        keys[place] = key_of(cpu::project(level.row(row), level.row(split.from),
                                          level.row(split.to), level.width, instruction_set()),
                             row);
      }
    }
  });
  parallel_rows(level.nodes(), 16 * level.span(0).size, [&](Span nodes) {
    for (int64_t node = nodes.begin; node < nodes.begin + nodes.size; ++node) {
      const Span span = level.span(node);
      uint64_t* own = keys + span.begin;
      std::nth_element(own, keys + level.median(node), own + span.size);
      level.split(node).threshold = value_in(keys[level.median(node)]);
      std::transform(own, own + span.size, trees.orders + span.begin, tag_in);
    }
  });
}

void split_on_cuda(const Level& level, const at::Tensor& keys, const at::Tensor& orders) {
  on_cuda(
      [&](auto device) { cuda::launch_project(level, keys.mutable_data_ptr<int64_t>(), device); });
  const auto [sorted, moves] = keys.sort(std::optional<bool>(true), 0, false);
  orders.copy_(orders.take(moves).view_as(orders));
  parallel_for(keys, level.nodes(), 1, SetThresholds{level, sorted.const_data_ptr<int64_t>()});
}

}  // namespace

Forest Forest::grow(const at::Tensor& rows, const at::Tensor& members, int64_t leaf_size,
                    uint64_t key) {
  const int64_t n_trees = members.size(0);
  const int64_t count = members.size(1);
  const at::TensorOptions integers = rows.options().dtype(at::kInt);
  const auto leaves = static_cast<int64_t>(std::bit_ceil<uint64_t>(ceil_div(count, leaf_size)));
  Forest forest = {members, at::zeros({n_trees, leaves, 4}, integers)};
  const at::Tensor keys = at::empty({n_trees * count}, integers.dtype(at::kLong));
  for (Level level = {forest.trees(), 0, rows.const_data_ptr<float>(), rows.size(1)};
       level.level < level.trees.depth; ++level.level) {
    parallel_for(rows, level.nodes(), 4 * level.width,
                 ChooseDirections{level, derive_key(key, level.level)});
    if (rows.is_cpu()) {
      split_on_cpu(level, static_cast<uint64_t*>(keys.mutable_data_ptr()));
    } else {
      split_on_cuda(level, keys, forest.orders);
    }
  }
  return forest;
}

Trees Forest::trees() const {
  return {orders.size(0), orders.size(1),
          static_cast<uint32_t>(std::countr_zero<uint64_t>(splits.size(1))),
          orders.data_ptr<int32_t>(), static_cast<Split*>(splits.data_ptr())};
}

}  // namespace torch_knn::graph
