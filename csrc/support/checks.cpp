#include "support/checks.h"

#include <algorithm>
#include <array>
#include <limits>
#include <span>
#include <string>
#include <utility>

namespace torch_knn {
namespace {

constexpr std::array<std::pair<std::string_view, Metric>, 5> kMetrics = {{
    {"euclidean", Metric::Euclidean},
    {"l2", Metric::Euclidean},
    {"sqeuclidean", Metric::SqEuclidean},
    {"cosine", Metric::Cosine},
    {"inner_product", Metric::InnerProduct},
}};

void check_numeric(Named argument) {
  constexpr std::array kAccepted = {at::kFloat,    at::kDouble, at::kHalf,
                                    at::kBFloat16, at::kByte,   at::kChar};
  TORCH_CHECK(std::ranges::count(kAccepted, argument.tensor.scalar_type()) != 0, argument.name,
              " must be float32, float64, float16, bfloat16, uint8 or int8, got ",
              argument.tensor.scalar_type());
}

}  // namespace

Metric parse_metric(std::string_view name) {
  for (const auto& [known, metric] : kMetrics) {
    if (known == name) return metric;
  }
  std::string names;
  for (const auto& entry : kMetrics) names.append(names.empty() ? "" : ", ").append(entry.first);
  TORCH_CHECK(false, "metric must be one of ", names, ", got '", name, "'");
}

void check_dense(Named argument) {
  TORCH_CHECK(argument.tensor.defined(), argument.name, " must be a tensor, got an undefined one");
  TORCH_CHECK(!argument.tensor.is_nested(), argument.name,
              " must be a dense tensor, got a nested one");
  TORCH_CHECK(argument.tensor.layout() == at::kStrided, argument.name,
              " must be a dense tensor, got layout ", argument.tensor.layout());
}

void check_same_device(Named argument, Named reference) {
  check_dense(argument);
  TORCH_CHECK(argument.tensor.device() == reference.tensor.device(), argument.name,
              " must be on the device of ", reference.name, " (", reference.tensor.device(),
              "), got ", argument.tensor.device());
}

void check_integer(Named argument) {
  const at::ScalarType dtype = argument.tensor.scalar_type();
  TORCH_CHECK(dtype == at::kLong || dtype == at::kInt, argument.name,
              " must be int64 or int32, got ", dtype);
}

at::ScalarType working_dtype(Named first, Named second) {
  check_numeric(first);
  check_numeric(second);
  const bool is_double =
      first.tensor.scalar_type() == at::kDouble || second.tensor.scalar_type() == at::kDouble;
  return is_double ? at::kDouble : at::kFloat;
}

void check_working_dtype(Named first, Named second) {
  const at::ScalarType dtype = working_dtype(first, second);
  TORCH_CHECK(first.tensor.scalar_type() == dtype && second.tensor.scalar_type() == dtype,
              first.name, " and ", second.name, " must both be float32 or both float64, got ",
              first.tensor.scalar_type(), " and ", second.tensor.scalar_type());
}

c10::SymDimVector check_rows(Named query, Named corpus) {
  check_dense(query);
  check_same_device(corpus, query);
  for (const Named& argument : {query, corpus}) {
    TORCH_CHECK(argument.tensor.dim() >= 2, argument.name,
                " must have shape [..., rows, columns], got ", argument.tensor.sym_sizes());
  }
  TORCH_SYM_CHECK(corpus.tensor.sym_size(-1).sym_eq(query.tensor.sym_size(-1)), corpus.name,
                  " must have as many columns as ", query.name, " (", query.tensor.sym_size(-1),
                  "), got ", corpus.tensor.sym_size(-1));
  // A symbolic size is checked when the search runs: a guard would narrow exported programs.
  const int64_t rows = corpus.tensor.sym_size(-2).maybe_as_int().value_or(0);
  TORCH_CHECK(rows <= std::numeric_limits<int32_t>::max(), corpus.name,
              " must have at most 2147483647 rows, got ", rows);
  return broadcast_batch(corpus, batch_shape(query.tensor), query.name);
}

c10::SymIntArrayRef batch_shape(const at::Tensor& tensor) {
  return tensor.sym_sizes().slice(0, tensor.dim() - 2);
}

c10::SymDimVector broadcast_batch(Named argument, c10::SymIntArrayRef batch, const char* others) {
  const c10::SymIntArrayRef own = batch_shape(argument.tensor);
  const c10::SymIntArrayRef longer = own.size() > batch.size() ? own : batch;
  const c10::SymIntArrayRef shorter = own.size() > batch.size() ? batch : own;
  c10::SymDimVector result(longer.begin(), longer.end());
  for (size_t i = 0; i < shorter.size(); ++i) {
    c10::SymInt& size = result[longer.size() - shorter.size() + i];
    if (TORCH_GUARD_OR_FALSE(size.sym_eq(1))) {
      size = shorter[i];
    } else if (!TORCH_GUARD_OR_FALSE(shorter[i].sym_eq(1))) {
      TORCH_SYM_CHECK(size.sym_eq(shorter[i]), argument.name,
                      " must have batch dimensions that broadcast with those of ", others, " (",
                      batch, "), got ", own);
    }
  }
  return result;
}

void check_index_range(const at::Tensor& indices, int64_t rows) {
  for (const int64_t index : std::span(indices.const_data_ptr<int64_t>(), indices.numel())) {
    TORCH_CHECK(index >= -1 && index < rows, "indices must be -1 (padding) or within [0, ", rows,
                "), got ", index);
  }
}

}  // namespace torch_knn
