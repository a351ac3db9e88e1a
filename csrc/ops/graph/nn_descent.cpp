// The forest's graph, and NN-descent.

#include "kernels/common/graph/nn_descent.h"

#include "kernels/common/random.h"
#include "ops/graph/lists.h"
#include "support/batch_layout.h"
#include "support/huge_pages.h"

namespace torch_knn {
namespace {

using namespace graph;  // NOLINT(google-build-using-namespace)

constexpr int64_t kForestTrees = 16;
constexpr int64_t kDescentTrees = 6;
constexpr int64_t kIterations = 20;

void join_given(const NeighborLists& lists, const at::Tensor& given) {
  const at::Tensor indices = given.to(at::kLong).contiguous();
  const int64_t rows = indices.size(0);
  if (indices.is_cpu()) check_index_range({"init", indices}, rows);
  for (int64_t first = 0; first < indices.size(1); first += kGroupRows - 1) {
    parallel_for(indices, rows, kGroupRows,
                 GivenGroups{indices.const_data_ptr<int64_t>(), rows, indices.size(1), first,
                             lists.groups()});
    lists.join(rows);
  }
}

void fill(const NeighborLists& lists) {
  const Lists own = lists.lists();
  const int64_t stride = golden_stride(static_cast<uint32_t>(own.rows));
  for (int64_t step = 1; step <= own.length; step += kGroupRows - 1) {
    parallel_for(lists.rows(), own.rows, kGroupRows,
                 FillingGroups{own, stride, step, lists.groups()});
    lists.join(own.rows);
  }
}

// The lists must be full.
void descend(const NeighborLists& lists, const at::Tensor& order, const GraphOptions& options,
             uint64_t key) {
  const Lists own = lists.lists();
  const at::Tensor& like = lists.rows();
  const auto allocate = [&](at::IntArrayRef shape) {
    return with_huge_pages(at::empty(shape, like.options().dtype(at::kInt))).fill_(-1);
  };
  const at::Tensor known = allocate({own.rows, own.length});
  const at::Tensor reverse = allocate({own.rows, 2, kSampled});
  const Buffer<int64_t> unjoined(like, 1);
  // An iteration joins only so many of each list's new neighbours.
  const int64_t iterations = options.max_iter.value_or(kIterations + 2 * own.length / kSampled);
  for (int64_t iteration = 0; iteration < iterations; ++iteration) {
    const Samples samples = {own,
                             static_cast<uint32_t*>(known.mutable_data_ptr()),
                             static_cast<uint32_t*>(reverse.mutable_data_ptr()),
                             data_or_null<int32_t>(order),
                             lists.groups(),
                             derive_key(key, iteration)};
    parallel_reduce(like, own.rows, MarkNew{samples, unjoined.data()});
    const auto share =
        static_cast<double>(unjoined.read_first()) / static_cast<double>(known.numel());
    if (share <= options.tolerance) return;
    parallel_for(like, own.rows, 16 * own.length, SampleForward{samples});
    parallel_for(like, own.rows, int64_t{16} * kGroupRows, SampleReverse{samples});
    lists.join(own.rows);
  }
}

}  // namespace

int64_t descent_length(int64_t k) { return std::max<int64_t>(k + 8, 20); }

at::Tensor forest_neighbors(const GraphProblem& problem, const GraphOptions& options) {
  const NeighborLists lists(problem, std::min(problem.k, problem.rows.size(0) - 1));
  lists.join_forest(options.n_trees.value_or(kForestTrees), options.leaf_size, problem.seed);
  return lists.indices(problem.k);
}

at::Tensor descent_neighbors(const GraphProblem& problem, const GraphOptions& options,
                             int64_t length) {
  const NeighborLists lists(problem, std::min(length, problem.rows.size(0) - 1));
  const int64_t n_trees = options.n_trees.value_or(options.init.defined() ? 0 : kDescentTrees);
  if (options.init.defined()) join_given(lists, options.init);
  // One tree's leaves are closed to one another, so they must leave room for the scattered rows.
  const int64_t leaf_size =
      n_trees == 1 ? std::min(options.leaf_size, length / 2) : options.leaf_size;
  const at::Tensor order =
      n_trees > 0 ? lists.join_forest(n_trees, leaf_size, problem.seed) : at::Tensor();
  fill(lists);
  descend(lists, order, options, ~static_cast<uint64_t>(problem.seed));
  return lists.indices(problem.k);
}

}  // namespace torch_knn
