#include "ops/graph_index/index.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include <bit>

#include "kernels/common/graph/beam.h"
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

// Takes in tensors that come from outside, and returns checked copies.
std::vector<at::Tensor> restore(at::TensorList tensors, std::string_view metric, int64_t dim) {
  const Index given = Index::from(tensors, metric);
  const EditGuard guard(given.header.device());
  check_header(given.header[0].item<int64_t>(), given.header[1].item<int64_t>(), given.metric);
  TORCH_CHECK(given.row_bits.size(1) == dim, "the index must have dim ", dim, ", got ",
              given.row_bits.size(1));
  std::vector<at::Tensor> copies = dense_copies(tensors);
  const Index index = Index::from(copies, metric);
  index.check_layout();
  check_values(index);
  return copies;
}

}  // namespace

Index Index::from(at::TensorList tensors, std::string_view metric) {
  check_parts(kParts, tensors);
  Index index = {
      parse_index_metric(metric), tensors[0], tensors[1], tensors[2], tensors[3], tensors[4],
      {tensors[5], tensors[6]}};
  const c10::SymInt rows = index.row_bits.sym_size(0);
  check_part_shape("header", index.header, {2});
  check_part_shape("inverse_norm_bits", index.inverse_norm_bits,
                   {routes_by_angle(index.metric) ? rows : 0});
  check_part_shape("next_copies", index.next_copies, {rows});
  check_part_shape("edges", index.edges, {rows, index.edges.sym_size(1)});
  check_part_shape("tree_orders", index.forest.orders,
                   {kRoutingTrees, index.forest.orders.sym_size(1)});
  check_part_shape("tree_splits", index.forest.splits,
                   {kRoutingTrees, index.forest.splits.sym_size(1), 4});
  return index;
}

void Index::check_layout() const {
  check_parts_dense(kParts, tensors());
  const int64_t rows = row_bits.size(0);
  const int64_t distinct = forest.orders.size(1);
  const int64_t leaves = forest.splits.size(1);
  TORCH_CHECK(rows <= kLargest<int32_t> && std::has_single_bit<uint64_t>(leaves) &&
                  leaves <= std::max<int64_t>(distinct, 1) && distinct <= rows &&
                  (distinct > 0) == (rows > 0),
              "the index is inconsistent: its trees do not fit its rows");
}

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_eager<&restore>(library,
                         "graph_index_restore(Tensor[] index, str metric, int dim) -> Tensor[]");
}

}  // namespace torch_knn::graph
