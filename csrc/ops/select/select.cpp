#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <c10/core/DeviceGuard.h>
#include <torch_knn/neighbors.h>

#include <span>

#include "kernels/cpu/select_row.h"
#include "ops/gather/gather.h"
#include "support/batch_layout.h"
#include "support/checks.h"
#include "support/dispatch.h"
#include "support/each.h"

#ifdef TORCH_KNN_WITH_CUDA
#include "ops/select/cuda_passes.h"
#endif

namespace torch_knn {
namespace {

using TensorPair = std::tuple<at::Tensor, at::Tensor>;

// Past this, one warp's sorts are slower than sorting whole rows.
constexpr int64_t kMaxWarpK = 1024;
constexpr int64_t kSortedValues = 1 << 24;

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

at::Tensor select_meta(const at::Tensor& values, c10::SymInt k,
                       bool /*largest*/,  // NOLINT(*-value-param)
                       bool exclude_diagonal, const OptionalTensor& lengths) {
  return at::empty_symint(check_selection(values, k, exclude_diagonal, lengths),
                          values.options().dtype(at::kLong));
}

// `matrix` is [rows, columns], and `indices` [rows, k].
template <class T>
void select_by_sorting(const ValueRows<T>& rules, const at::Tensor& matrix,
                       const at::Tensor& lengths, const at::Tensor& indices) {
  const at::Tensor columns = at::arange(matrix.size(1), indices.options());
  const int64_t k = std::min(indices.size(1), matrix.size(1));
  const int64_t step = ceil_div(kSortedValues, matrix.size(1));
  indices.fill_(-1);
  for (int64_t first = 0; first < matrix.size(0); first += step) {
    const int64_t end = std::min(first + step, matrix.size(0));
    const at::Tensor part = matrix.slice(0, first, end);
    const at::Tensor ranks = rules.largest ? 0 - part : 0 + part;
    ranks.masked_fill_(ranks.isnan(), kNaN<double>);
    if (lengths.defined()) {
      ranks.masked_fill_(columns.ge(lengths.view({-1, 1}).slice(0, first, end)), kNaN<double>);
    }
    if (rules.diagonal_rows > 0) {
      const at::Tensor own = at::arange(first, end, indices.options()) % rules.diagonal_rows;
      ranks.masked_fill_(columns.eq(own.unsqueeze(1)), kNaN<double>);
    }
    const auto [sorted, order] = ranks.sort(std::optional<bool>(true), 1, false);
    indices.slice(0, first, end)
        .slice(1, 0, k)
        .copy_(order.slice(1, 0, k).masked_fill(sorted.slice(1, 0, k).isnan(), -1));
  }
}

at::Tensor select_host(const at::Tensor& values, int64_t k, bool largest, bool exclude_diagonal,
                       const OptionalTensor& given_lengths) {
  const c10::DeviceGuard guard(values.device());
  at::Tensor indices = select_meta(values, k, largest, exclude_diagonal, given_lengths);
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
    const Output<T> output = {nullptr, indices.mutable_data_ptr<int64_t>(), k, largest,
                              kInfinity<T>};
    if (matrix.is_cpu()) {
      CpuScratch scratch;
      parallel_rows(matrix.size(0), columns, [&](Span span) {
        std::pmr::vector<Candidate<T>> buffer(&scratch);
        for (int64_t row = span.begin; row < span.begin + span.size; ++row) {
          cpu::select_row(rows, row, output, buffer);
        }
      });
    } else if (std::min(k, columns) > kMaxWarpK) {
      select_by_sorting(rows, matrix, lengths, indices.view({-1, k}));
    } else {
#ifdef TORCH_KNN_WITH_CUDA
      select_on_cuda(rows, matrix.size(0), columns, 1, output);
#else
      refuse_cuda();
#endif
    }
  });
  return indices;
}

// Integers have no infinity, so their extreme stands for it.
at::Scalar padding_of(at::ScalarType dtype, bool largest) {
  if (dtype == at::kByte) return largest ? 0 : UINT8_MAX;
  if (dtype == at::kChar) return largest ? INT8_MIN : INT8_MAX;
  return largest ? -kInfinity<double> : kInfinity<double>;
}

// Unlike at::gather, this keeps only the indices for backward, not the matrix.
at::Tensor take_columns(const at::Tensor& values, const at::Tensor& indices,
                        const at::Scalar& fill) {
  return gather_neighbors(values.unsqueeze(-1), indices.unsqueeze(-2), fill)
      .squeeze(-1)
      .squeeze(-2);
}

TensorPair select(const at::Tensor& values, c10::SymInt k, bool largest, bool exclude_diagonal,
                  const OptionalTensor& lengths) {
  static const auto op = find_operator<decltype(select_meta)>("_select_k");
  check_selection(values, k, exclude_diagonal, lengths);
  const at::Tensor indices =
      op.call(values.detach(), std::move(k), largest, exclude_diagonal, lengths);
  return {take_columns(values, indices, padding_of(values.scalar_type(), largest)), indices};
}

TensorPair merge(at::TensorList distances, at::TensorList indices, c10::SymInt k, bool largest) {
  TORCH_CHECK(!distances.empty() && indices.size() == distances.size(),
              "distances and indices must be lists of one length, at least 1, got ",
              distances.size(), " and ", indices.size());
  const Named first = {"distances", distances[0]};
  for (size_t i = 0; i < distances.size(); ++i) {
    const at::Tensor& part = distances[i];
    check_same_device({"distances", part}, first);
    TORCH_CHECK(part.is_floating_point(), "distances must be floating-point, got ",
                part.scalar_type());
    TORCH_CHECK(part.dim() >= 1 && part.dim() == distances[0].dim() &&
                    part.sym_sizes().slice(0, part.dim() - 1) ==
                        distances[0].sym_sizes().slice(0, part.dim() - 1),
                "distances must have shapes [..., k] that differ in k alone, got ",
                distances[0].sym_sizes(), " and ", part.sym_sizes());
    check_same_device({"indices", indices[i]}, first);
    check_integer({"indices", indices[i]});
    check_same_shape({"indices", indices[i]}, {"distances", part});
  }
  // In the order of their indices, ties go the way they do in one search.
  const auto [sorted, order] = call_valid_indices(at::cat(indices, -1), kLargest<int64_t>)
                                   .sort(std::optional<bool>(true), -1, false);
  const at::Tensor joined = at::cat(distances, -1);
  const at::Tensor values = joined.to(working_dtype({"distances", joined}, {"distances", joined}))
                                .gather(-1, order)
                                .masked_fill(sorted.lt(0), kNaN<double>);
  const auto [chosen, places] = select(values, std::move(k), largest, false, {});
  return {chosen, take_columns(sorted, places, -1)};
}

}  // namespace

Neighbors select_k(const at::Tensor& values, c10::SymInt k, bool largest, bool exclude_diagonal,
                   const OptionalTensor& lengths) {
  static const auto op = find_operator<decltype(select)>("select_k");
  auto [chosen, indices] = op.call(values, std::move(k), largest, exclude_diagonal, lengths);
  return {std::move(chosen), std::move(indices)};
}

Neighbors merge_neighbors(at::TensorList distances, at::TensorList indices, c10::SymInt k,
                          bool largest) {
  static const auto op = find_operator<decltype(merge)>("merge_neighbors");
  auto [chosen, rows] = op.call(distances, indices, std::move(k), largest);
  return {std::move(chosen), std::move(rows)};
}

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_composite<&select>(
      library,
      "select_k(Tensor values, SymInt k, bool largest=False, bool exclude_diagonal=False, "
      "Tensor? lengths=None) -> (Tensor, Tensor)");
  define_composite<&merge>(
      library,
      "merge_neighbors(Tensor[] distances, Tensor[] indices, SymInt k, bool largest=False) "
      "-> (Tensor, Tensor)");
  define_private(
      library,
      "_select_k(Tensor values, SymInt k, bool largest, bool exclude_diagonal, Tensor? lengths) "
      "-> Tensor");
  implement<&select_meta, &select_host>(library, "_select_k");
}

}  // namespace torch_knn
