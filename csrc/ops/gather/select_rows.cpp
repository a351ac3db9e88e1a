// _select_rows: index_select of a table's rows, as an operator that a compiler cannot see into. It
// would otherwise save the table and select again in backward, after a memory bank has moved on.
// Rows out of range are clamped.

#include "support/autograd_node.h"
#include "support/checks.h"
#include "support/dispatch.h"

namespace torch_knn {
namespace {

at::Tensor in_range(const at::Tensor& rows, const at::Tensor& table) {
  return rows.clamp(0, table.sym_size(0) - 1);
}

at::Tensor select_rows_host(bool is_meta, const at::Tensor& table, const at::Tensor& rows) {
  check_same_device({"rows", rows}, {"table", table});
  check_integer({"rows", rows});
  TORCH_CHECK(table.dim() == 2 && rows.dim() == 1,
              "table and rows must have 2 dimensions and 1, got ", table.dim(), " and ",
              rows.dim());
  at::Tensor selected = at::empty_symint({rows.sym_size(0), table.sym_size(1)}, table.options());
  if (is_meta) return selected;
  TORCH_CHECK(table.size(0) > 0, "table must have a row to select, got none");
  return at::index_select_out(selected, table, 0, in_range(rows, table));
}

Tensors select_rows_backward(const Derivative::Context& context, const Tensors& gradients,
                             const std::vector<bool>& /*needed*/) {
  const at::Tensor& table = context.inputs[0];
  return {at::index_select_backward_symint(gradients[0], table.sym_sizes(), 0,
                                           in_range(context.saved[0], table))};
}

Tensors select_rows_forward(const Derivative::Context& context, const Tensors& tangents) {
  return {call_operator<"_select_rows">(tangents[0], context.saved[0])};
}

at::Tensor select_rows_autograd(const at::Tensor& table, const at::Tensor& rows) {
  at::Tensor selected = below_autograd([&] { return call_operator<"_select_rows">(table, rows); });
  attach_derivative(
      {"SelectRowsBackward", select_rows_backward, select_rows_forward, /*reads_inputs=*/false},
      {{table}, {rows}, {}}, {selected});
  return selected;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_operator<&select_rows_host, &select_rows_autograd>(
      library, "_select_rows(Tensor table, Tensor rows) -> Tensor");
}

}  // namespace torch_knn
