#include "ops/gather/gather.h"

#include <cmath>

#include "support/checks.h"
#include "support/dispatch.h"

namespace torch_knn {
namespace {

c10::SymDimVector with_trailing(c10::SymIntArrayRef shape, c10::SymIntArrayRef trailing) {
  c10::SymDimVector result(shape.begin(), shape.end());
  result.append(trailing.begin(), trailing.end());
  return result;
}

c10::SymInt row_count(const at::Tensor& values) {
  return c10::multiply_integers(batch_shape(values)) * values.sym_size(-2);
}

// ATen cannot select among wide unsigned integers, so they travel wrapped into signed ones.
at::ScalarType selectable(at::ScalarType dtype) {
  switch (dtype) {
    case at::kUInt16:
      return at::kShort;
    case at::kUInt32:
      return at::kInt;
    case at::kUInt64:
      return at::kLong;
    default:
      return dtype;
  }
}

void check_fill_value(const at::Scalar& fill, at::ScalarType dtype) {
  if (fill.isSymbolic() || !at::isIntegralType(dtype, /*includeBool=*/true)) return;
  const bool is_signed = at::isSignedType(dtype);
  const int bits = dtype == at::kBool ? 1 : 8 * static_cast<int>(at::elementSize(dtype));
  const long double end = std::ldexp(1.0L, is_signed ? bits - 1 : bits);
  long double value = fill.isComplex() ? kNaN<double> : fill.toDouble();
  if (fill.type() == at::kLong) value = fill.toLong();
  TORCH_CHECK(value == std::trunc(value) && value >= (is_signed ? -end : 0) && value < end,
              "fill_value must be a value of the dtype of values (", dtype, "), got ", fill);
}

// The CPU refuses an index out of range. Other devices cannot without waiting, and make it -1.
at::Tensor valid_indices_cpu(const at::Tensor& indices, int64_t rows) {
  check_integer({"indices", indices});
  at::Tensor result = indices.to(at::kLong, false, /*copy=*/true, at::MemoryFormat::Contiguous);
  check_index_range({"indices", result}, rows);
  return result;
}

at::Tensor valid_indices(const at::Tensor& indices, c10::SymInt rows) {
  check_integer({"indices", indices});
  const at::Tensor wide = indices.to(at::kLong);
  return at::where(wide.lt(std::move(rows)), wide.clamp_min(-1), -1).contiguous();
}

// `rows` count over the whole batch, and are -1 where they are missing.
at::Tensor gather_or_fill(const at::Tensor& values, const at::Tensor& rows,
                          const at::Tensor& filler) {
  const c10::SymInt width = values.sym_size(-1);
  const at::ScalarType dtype = selectable(values.scalar_type());
  const at::Tensor table = values.to(dtype).reshape_symint({row_count(values), width});
  const OptionalTensor fillers = filler.to(dtype).expand_as(rows).reshape(-1);
  return call_operator<"_select_rows">(table, rows.reshape(-1), fillers)
      .view_symint(with_trailing(rows.sym_sizes(), {width}))
      .to(values.scalar_type());
}

at::Tensor gather_neighbors_composite(const at::Tensor& values, const at::Tensor& indices,
                                      const at::Scalar& fill_value) {
  check_dense({"values", values});
  check_same_device({"indices", indices}, {"values", values});
  TORCH_CHECK(values.dim() >= 1, "values must have shape [..., rows, columns] or [rows], got []");
  TORCH_CHECK(indices.dim() >= 2, "indices must have shape [..., n, k], got ", indices.sym_sizes());
  check_fill_value(fill_value, values.scalar_type());
  const at::Tensor table = values.dim() == 1 ? values.unsqueeze(1) : values;
  broadcast_batch({"indices", indices}, batch_shape(table), "values");

  const at::Tensor valid = call_valid_indices(indices, table.sym_size(-2));
  at::Tensor filler = at::scalar_tensor(fill_value, values.options());
  if (values.is_floating_point() || values.is_complex()) {
    filler =
        at::where(valid.eq(indices), filler, at::scalar_tensor(kNaN<double>, values.options()));
  }
  const at::Tensor rows =
      table.dim() == 2 ? valid : flat_rows(table, valid).masked_fill(valid.lt(0), -1);
  const at::Tensor gathered = gather_or_fill(table, rows, filler);
  return values.dim() == 1 ? gathered.squeeze(-1) : gathered;
}

}  // namespace

at::Tensor call_valid_indices(const at::Tensor& indices, c10::SymInt rows) {
  return call_operator<"_valid_indices">(indices, rows);
}

at::Tensor flat_rows(const at::Tensor& values, const at::Tensor& indices) {
  if (values.dim() == 2) return indices;
  const c10::SymIntArrayRef batch = batch_shape(values);
  const at::Tensor parts = at::arange(c10::multiply_integers(batch), indices.options());
  return indices + parts.view_symint(with_trailing(batch, {1, 1})) * values.sym_size(-2);
}

at::Tensor gather_rows(const at::Tensor& values, const at::Tensor& rows, const at::Tensor& missing,
                       const at::Scalar& fill) {
  return gather_or_fill(values, rows.masked_fill(missing, -1),
                        at::scalar_tensor(fill, values.options()));
}

at::Tensor scatter_rows(const at::Tensor& values, const at::Tensor& rows,
                        const at::Tensor& addends) {
  const c10::SymInt width = values.sym_size(-1);
  // Padding names row 0, so there must be one.
  return addends.new_zeros_symint({row_count(values) + 1, width})
      .index_add(0, rows.reshape(-1), addends.reshape_symint({rows.sym_numel(), width}))
      .slice_symint(0, 0, row_count(values))
      .view_symint(values.sym_sizes());
}

at::Tensor gather_neighbors(const at::Tensor& values, const at::Tensor& indices,
                            const at::Scalar& fill_value) {
  return call_operator<"gather_neighbors">(values, indices, fill_value);
}

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_composite<&gather_neighbors_composite>(
      library, "gather_neighbors(Tensor values, Tensor indices, Scalar fill_value=0) -> Tensor");
  define_schema(library, "_valid_indices(Tensor indices, SymInt rows) -> Tensor");
  library.impl("_valid_indices", c10::DispatchKey::CPU, TORCH_FN(valid_indices_cpu));
  library.impl("_valid_indices", c10::DispatchKey::CompositeExplicitAutograd,
               TORCH_FN(valid_indices));
  library.impl("_valid_indices", c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
}

}  // namespace torch_knn
