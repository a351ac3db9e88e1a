#include <span>

#include "kernels/cpu/select/select_row.h"
#include "ops/gather/gather.h"
#include "ops/select/cuda_select.h"
#include "support/batch_layout.h"
#include "support/checks.h"
#include "support/dispatch.h"
#include "support/parallel_for.h"

namespace torch_knn {
namespace {

c10::SymDimVector check_selection(const at::Tensor& values, const c10::SymInt& k,
                                  bool exclude_diagonal, const OptionalTensor& lengths) {
  const Named named = {"values", values};
  check_dense(named);
  working_dtype(named, named);
  TORCH_CHECK(values.dim() >= (exclude_diagonal ? 2 : 1), "values must have shape ",
              exclude_diagonal ? "[..., rows, columns]" : "[..., columns]", ", got ",
              values.sym_sizes());
  check_count("the number of columns of values", values.sym_size(-1).maybe_as_int().value_or(0), 0);
  TORCH_SYM_CHECK(k.sym_ge(0), "k must be at least 0, got ", k);
  c10::SymDimVector shape(values.sym_sizes().begin(), values.sym_sizes().end() - 1);
  if (lengths) {
    check_same_device({"lengths", *lengths}, named);
    check_integer({"lengths", *lengths});
    TORCH_CHECK(at::is_expandable_to(lengths->sym_sizes(), shape),
                "lengths must have one entry for each row of values (shape ",
                c10::SymIntArrayRef(shape), "), got ", lengths->sym_sizes());
  }
  shape.push_back(k);
  return shape;
}

at::Tensor select_host(bool is_meta, const at::Tensor& values, c10::SymInt k, bool largest,
                       bool exclude_diagonal, const OptionalTensor& given_lengths) {
  at::Tensor indices = at::empty_symint(check_selection(values, k, exclude_diagonal, given_lengths),
                                        values.options().dtype(at::kLong));
  if (is_meta) return indices;
  const int64_t columns = values.size(-1);
  at::Tensor lengths;
  if (given_lengths) {
    lengths =
        given_lengths->to(at::kLong).expand(values.sizes().slice(0, values.dim() - 1)).contiguous();
  }
  if (given_lengths && lengths.is_cpu()) {
    for (const int64_t length : std::span(lengths.const_data_ptr<int64_t>(), lengths.numel())) {
      TORCH_CHECK(length >= 0 && length <= columns, "lengths must be within [0, ", columns,
                  "], got ", length);
    }
  }
  if (indices.numel() == 0 || columns == 0) return indices.fill_(-1);

  const at::Tensor matrix = values.to(working_dtype({"values", values}, {"values", values}))
                                .contiguous()
                                .view({-1, columns});
  visit_dtype(matrix, [&]<class T>(T) {
    const ValueRows<T> rows = {matrix.const_data_ptr<T>(), columns, data_or_null<int64_t>(lengths),
                               exclude_diagonal ? values.size(-2) : 0, largest};
    const Output<T> output = {nullptr, indices.mutable_data_ptr<int64_t>(), k.expect_int(), largest,
                              kInfinity<T>};
    if (!matrix.is_cpu()) {
      return on_cuda([&](auto /*device*/) { select_on_cuda(rows, matrix.size(0), output); });
    }
    CpuScratch scratch;
    parallel_rows(matrix.size(0), columns, [&](Span span) {
      std::pmr::vector<Candidate<T>> buffer(&scratch);
      for (int64_t row = span.begin; row < span.begin + span.size; ++row) {
        cpu::select_row(rows, row, output, buffer);
      }
    });
  });
  return indices;
}

// Integers have no infinity, so their extreme stands for it.
at::Scalar padding_of(at::ScalarType dtype, bool largest) {
  if (dtype == at::kByte) return largest ? 0 : UINT8_MAX;
  if (dtype == at::kChar) return largest ? INT8_MIN : INT8_MAX;
  return largest ? -kInfinity<double> : kInfinity<double>;
}

TensorPair select(const at::Tensor& values, c10::SymInt k, bool largest, bool exclude_diagonal,
                  const OptionalTensor& lengths) {
  check_selection(values, k, exclude_diagonal, lengths);
  const at::Tensor indices =
      call_operator<"_select_k">(values.detach(), k, largest, exclude_diagonal, lengths);
  const at::Tensor chosen =
      take_columns(values, indices, padding_of(values.scalar_type(), largest));
  if (!lengths || !values.is_floating_point()) return {chosen, indices};
  // The CPU has refused such lengths already.
  const at::Tensor is_bad = lengths->lt(0) | lengths->gt(values.sym_size(-1));
  return {chosen.masked_fill(is_bad.unsqueeze(-1), kNaN<double>), indices};
}

}  // namespace

Neighbors select_k(const at::Tensor& values, c10::SymInt k, bool largest, bool exclude_diagonal,
                   const OptionalTensor& lengths) {
  return call_search<"select_k">(values, k, largest, exclude_diagonal, lengths);
}

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_composite<&select>(
      library,
      "select_k(Tensor values, SymInt k, bool largest=False, bool exclude_diagonal=False, "
      "Tensor? lengths=None) -> (Tensor, Tensor)");
  define_operator<&select_host>(
      library,
      "_select_k(Tensor values, SymInt k, bool largest, bool exclude_diagonal, Tensor? lengths) "
      "-> Tensor");
}

}  // namespace torch_knn
