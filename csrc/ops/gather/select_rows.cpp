// _select_rows: index_select of a table's rows, as an operator that a compiler cannot see into. It
// would otherwise save the table and select again in backward, after a memory bank has moved on.
// A row out of range gets its filler, of which there is one for each of `rows`. Without fillers, it
// is clamped.

#include "kernels/common/gather/select_rows.h"

#include "ops/aggregate/aggregate.h"
#include "support/autograd_node.h"
#include "support/dispatch.h"
#include "support/parallel_for.h"

namespace torch_knn {
namespace {

// In the widest units that the table's layout allows.
template <int kBytes = 16>
void copy_rows(const at::Tensor& table, const at::Tensor& rows, const at::Tensor& fillers,
               const at::Tensor& selected) {
  const int64_t values = kBytes / table.element_size();
  if constexpr (kBytes > 1) {
    const bool fits = table.stride(1) == 1 && table.stride(0) % values == 0 &&
                      table.size(1) % values == 0 &&
                      reinterpret_cast<uintptr_t>(table.const_data_ptr()) % kBytes == 0;
    if (values > 1 && !fits) return copy_rows<kBytes / 2>(table, rows, fillers, selected);
  }
  parallel_for(table, selected.numel() / values, 8,
               SelectRows<kBytes>{
                   table.const_data_ptr(), table.size(0), table.stride(0) / values, table.stride(1),
                   table.size(1) / values, rows.const_data_ptr<int64_t>(),
                   fillers.defined() ? static_cast<const char*>(fillers.const_data_ptr()) : nullptr,
                   static_cast<int>(table.element_size()), selected.mutable_data_ptr()});
}

at::Tensor select_rows_host(bool is_meta, const at::Tensor& table, const at::Tensor& rows,
                            const OptionalTensor& fillers) {
  check_same_device({"rows", rows}, {"table", table});
  check_integer({"rows", rows});
  TORCH_CHECK(table.dim() == 2 && rows.dim() == 1,
              "table and rows must have 2 dimensions and 1, got ", table.dim(), " and ",
              rows.dim());
  at::Tensor selected = at::empty_symint({rows.sym_size(0), table.sym_size(1)}, table.options());
  if (is_meta) return selected;
  if (fillers) {
    check_values({"fillers", *fillers}, table.scalar_type(), rows.numel(), {"table", table});
  }
  TORCH_CHECK(fillers || table.size(0) > 0, "table must have a row to select, got none");
  copy_rows(table, rows.to(at::kLong).contiguous(), fillers ? fillers->contiguous() : at::Tensor(),
            selected);
  return selected;
}

// The option says whether there are fillers.
Tensors select_rows_backward(const Derivative::Context& context, const Tensors& gradients,
                             const std::vector<bool>& /*needed*/) {
  const at::Tensor& table = context.inputs[0];
  const c10::SymInt count = table.sym_size(0);
  const at::Tensor rows =
      context.options[0].toBool() ? context.saved[0] : context.saved[0].clamp(0, count - 1);
  // For rows of one value, the reverse adjacency would be larger than the gradient itself.
  if (can_aggregate(table.scalar_type()) && !TORCH_GUARD_OR_FALSE(table.sym_size(1).sym_eq(1))) {
    return {
        call_sum_choosers(gradients[0].unsqueeze(0), rows.unsqueeze(0).unsqueeze(2), {}, {}, count)
            .squeeze(0)};
  }
  // Rows out of range go to a spare one.
  return {at::index_select_backward_symint(gradients[0], {count + 1, table.sym_size(1)}, 0,
                                           rows.clamp(-1, count).remainder(count + 1))
              .slice_symint(0, 0, count)};
}

Tensors select_rows_forward(const Derivative::Context& context, const Tensors& tangents) {
  const at::Tensor& rows = context.saved[0];
  OptionalTensor zeros;
  if (context.options[0].toBool()) {
    zeros = at::zeros_symint(rows.sym_sizes(), tangents[0].options());
  }
  return {call_operator<"_select_rows">(tangents[0], rows, zeros)};
}

at::Tensor select_rows_autograd(const at::Tensor& table, const at::Tensor& rows,
                                const OptionalTensor& fillers) {
  at::Tensor selected =
      below_autograd([&] { return call_operator<"_select_rows">(table, rows, fillers); });
  attach_derivative(
      {"SelectRowsBackward", select_rows_backward, select_rows_forward, /*reads_inputs=*/false},
      {{table}, {rows}, {fillers.has_value()}}, {selected});
  return selected;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_operator<&select_rows_host, &select_rows_autograd>(
      library, "_select_rows(Tensor table, Tensor rows, Tensor? fillers=None) -> Tensor");
}

}  // namespace torch_knn
