// Takes in tensors that come from outside: a file, or a state dict.

#include "kernels/common/index/graph/beam.h"
#include "ops/index/graph/index.h"
#include "ops/index/value.h"
#include "support/dispatch.h"

namespace torch_knn::graph {
namespace {

void check_values(const Index& index) {
  const int64_t rows = index.row_bits.size(0);
  if (rows == 0) return;
  const auto are_rows = [&](const at::Tensor& numbers) { return numbers.ge(0) & numbers.lt(rows); };
  const at::Tensor values = index.row_bits.view(at::kFloat);
  check_consistent(values.min().isfinite() & values.max().isfinite() &
                       index.inverse_norm_bits.view(at::kFloat).isfinite().all(),
                   "it holds NaN or infinity");
  check_consistent(are_rows(index.edges), "an edge leads to no row");
  check_consistent(are_rows(index.forest.splits.slice(2, 0, 2)), "a split names no row");
  const at::Tensor all = at::arange(rows, index.edges.options());
  const at::Tensor has_copy = index.next_copies.ne(0);
  check_consistent(~has_copy | (index.next_copies.gt(all) & index.next_copies.lt(rows)),
                   "a copy is no later row");
  // Every row is in the trees or is a copy.
  const at::Tensor listed = at::cat(
      {index.forest.orders, index.next_copies.masked_select(has_copy).expand({kRoutingTrees, -1})},
      1);
  TORCH_CHECK(std::get<0>(listed.sort(1)).equal(all.expand({kRoutingTrees, -1})),
              "the index is inconsistent: a tree lacks a row");
}

// Returns checked copies, in the current format.
Tensors restore(at::TensorList tensors, std::string_view metric, int64_t dim) {
  const Index given = Index::from(value_of(tensors), metric);
  const EditGuard guard(given.header.device());
  const Index index = Index::from(dense_copies(given.tensors()), metric);
  index.read_header();
  TORCH_CHECK(index.row_bits.size(1) == dim, "the index must have dim ", dim, ", got ",
              index.row_bits.size(1));
  index.check_layout();
  check_values(index);
  return upgraded(index).tensors();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_eager<&restore>(library,
                         "graph_index_restore(Tensor[] index, str metric, int dim) -> Tensor[]");
}

}  // namespace torch_knn::graph
