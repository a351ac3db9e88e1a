#include "ops/graph/lists.h"

#include "kernels/cpu/graph/graph.h"
#include "kernels/cuda/graph/graph.h"
#include "ops/graph/forest.h"
#include "ops/kmeans/lloyd.h"
#include "support/batch_layout.h"
#include "support/huge_pages.h"
#include "support/progress.h"
#include "tuning/workspace.h"

namespace torch_knn::graph {
namespace {

// Trees grow together up to this many places, for each of which a sort holds 64 bytes.
constexpr int64_t kMaxPlaces = tuning::workspace_share(2, 3) / 64;
constexpr int64_t kLeftOutShare = 29;
constexpr int64_t kGroupsPerTask = 64;
// A wider row repays the search for its page, and its copy would outweigh all other scratch.
constexpr int64_t kMaxCopiedWidth = 256;

}  // namespace

at::Tensor compared_rows(const at::Tensor& rows, Metric metric) {
  return metric == Metric::Cosine ? unit_rows(rows) : rows;
}

NeighborLists::NeighborLists(const GraphProblem& problem, int64_t length)
    : rows_(compared_rows(problem.rows, parse_metric(problem.metric, 2))),
      keys_(with_huge_pages(at::empty({rows_.size(0), length}, rows_.options().dtype(at::kLong)))
                .fill_(-1)),
      groups_(rows_, rows_.size(0)) {
  if (rows_.is_cpu() && rows_.size(1) <= kMaxCopiedWidth) {
    rows_ = with_huge_pages(at::empty_like(rows_)).copy_(rows_);
  }
  if (problem.metric == "cosine") is_zero_ = inverse_norms_of(problem.rows).eq(0);
}

Lists NeighborLists::lists() const {
  return {static_cast<uint64_t*>(keys_.mutable_data_ptr()), keys_.size(0), keys_.size(1)};
}

void NeighborLists::join(int64_t count) const {
  const Join join = {rows_.const_data_ptr<float>(),
                     rows_.size(1),
                     data_or_null<bool>(is_zero_),
                     groups(),
                     count,
                     lists()};
  if (!rows_.is_cpu()) return on_cuda([&](auto device) { cuda::launch_join(join, device); });
  std::vector<std::atomic_flag> locks(rows_.size(0));
  Progress progress("joins", count);
  parallel_tasks(ceil_div(count, kGroupsPerTask), [&](int64_t task) {
    const int64_t first = task * kGroupsPerTask;
    progress.update(first);
    cpu::join_groups(join, {first, std::min(kGroupsPerTask, count - first)}, locks.data(),
                     instruction_set());
  });
  progress.finish();
}

at::Tensor NeighborLists::join_trees(const at::Tensor& members, int64_t leaf_size,
                                     uint64_t key) const {
  const Forest forest = Forest::grow(rows_, members.to(at::kInt), leaf_size, key);
  const int64_t room = rows_.size(0);
  for (LeafGroups leaves = {forest.trees(), 0, groups()}; leaves.first < leaves.count();
       leaves.first += room) {
    const int64_t run = std::min(room, leaves.count() - leaves.first);
    parallel_for(rows_, run, kGroupRows, leaves);
    join(run);
  }
  return forest.orders;
}

at::Tensor NeighborLists::join_forest(int64_t n_trees, int64_t leaf_size, uint64_t key) const {
  const int64_t count = rows_.size(0);
  const at::Tensor all = at::arange(count, keys_.options()).unsqueeze(0);
  at::Tensor order = join_trees(all, leaf_size, derive_key(key, 0))[0];
  // Each further tree lacks a run of the rows. Otherwise all would cut rows on a line at the same
  // medians, and no join would ever cross those.
  const at::Tensor kept = all.slice(1, 0, count - count / kLeftOutShare);
  const int64_t together = std::max<int64_t>(1, kMaxPlaces / count);
  for (int64_t tree = 1; tree < n_trees && count > leaf_size; tree += together) {
    const at::Tensor numbers = at::arange(tree, std::min(tree + together, n_trees), all.options());
    const at::Tensor starts = (numbers * count).div(n_trees, "floor").unsqueeze(1);
    join_trees((kept + starts).remainder(count), leaf_size, derive_key(key, tree));
  }
  return order;
}

at::Tensor NeighborLists::indices(int64_t k) const {
  // The cast keeps a key's low half, which is its row or -1.
  return keys_.slice(1, 0, k).to(at::kInt).to(at::kLong);
}

}  // namespace torch_knn::graph
