#include "support/checks.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <span>
#include <string>
#include <utility>

namespace torch_knn {
namespace {

constexpr auto kMetrics = std::to_array<std::pair<std::string_view, Metric::Kind>>({
    {"euclidean", Metric::Euclidean},
    {"l2", Metric::Euclidean},
    {"sqeuclidean", Metric::SqEuclidean},
    {"cosine", Metric::Cosine},
    {"inner_product", Metric::InnerProduct},
    {"manhattan", Metric::Manhattan},
    {"l1", Metric::Manhattan},
    {"cityblock", Metric::Manhattan},
    {"chebyshev", Metric::Chebyshev},
    {"minkowski", Metric::Minkowski},
    {"correlation", Metric::Correlation},
    {"hamming", Metric::Hamming},
    {"jaccard", Metric::Jaccard},
});

Metric minkowski_with(double p) {
  TORCH_CHECK(p >= 1, "p must be at least 1 for the metric minkowski, got ", p);
  if (p == 1) return {Metric::Manhattan, p};
  if (p == 2) return {Metric::Euclidean, p};
  // From here on, not even float64 can tell the two apart.
  return {p >= 0x1p60 ? Metric::Chebyshev : Metric::Minkowski, p};
}

void check_numeric(Named argument) {
  constexpr std::array kAccepted = {at::kFloat,    at::kDouble, at::kHalf,
                                    at::kBFloat16, at::kByte,   at::kChar};
  TORCH_CHECK(std::ranges::count(kAccepted, argument.tensor.scalar_type()) != 0, argument.name,
              " must be float32, float64, float16, bfloat16, uint8 or int8, got ",
              argument.tensor.scalar_type());
}

}  // namespace

Metric parse_metric(std::string_view name, double p) {
  for (const auto& [known, metric] : kMetrics) {
    if (known == name) return metric == Metric::Minkowski ? minkowski_with(p) : Metric{metric, 0};
  }
  TORCH_CHECK(name != "hellinger",
              "metric must not be hellinger for dense rows. Convert them with to_sparse_csr().");
  std::string names;
  for (const auto& entry : kMetrics) names.append(names.empty() ? "" : ", ").append(entry.first);
  TORCH_CHECK(false, "metric must be one of ", names, ", got '", name, "'");
}

std::string_view name_of(Metric metric) {
  return std::ranges::find(kMetrics, metric.kind, &decltype(kMetrics)::value_type::second)->first;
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

void check_same_shape(Named argument, Named reference) {
  const c10::SymIntArrayRef own = argument.tensor.sym_sizes();
  const c10::SymIntArrayRef wanted = reference.tensor.sym_sizes();
  c10::SymBool is_same = own.size() == wanted.size();
  for (size_t i = 0; i < std::min(own.size(), wanted.size()); ++i) {
    is_same = is_same.sym_and(own[i].sym_eq(wanted[i]));
  }
  TORCH_SYM_CHECK(is_same, argument.name, " must have the shape of ", reference.name, " (", wanted,
                  "), got ", own);
}

void check_values(Named argument, at::ScalarType dtype, int64_t count, Named reference) {
  check_same_device(argument, reference);
  TORCH_CHECK(argument.tensor.scalar_type() == dtype && argument.tensor.sym_numel() == count,
              argument.name, " must hold ", count, " of ", dtype, ", got ",
              argument.tensor.scalar_type(), " of shape ", argument.tensor.sym_sizes());
}

void check_count(const char* name, int64_t value, int64_t least, int64_t most) {
  TORCH_CHECK(value >= least && value <= most, name, " must be within [", least, ", ", most,
              "], got ", value);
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

void check_finite(Named rows, const at::Tensor& mask) {
  if (rows.tensor.numel() == 0) return;
  // One pass over the values clears nearly all input. A sum would overflow in float16.
  const auto [least, greatest] = rows.tensor.aminmax();
  if (std::isfinite((least + greatest).item<double>())) return;
  at::Tensor is_bad = rows.tensor.isfinite().all(-1).logical_not();
  if (mask.defined()) is_bad = is_bad.logical_and(mask);
  const at::Tensor places = is_bad.nonzero();
  if (places.size(0) == 0) return;
  const at::Tensor first = places[0].cpu().contiguous();
  const at::IntArrayRef place(first.const_data_ptr<int64_t>(), first.numel());
  TORCH_CHECK(false, rows.name, " must be finite in ",
              rows.tensor.scalar_type() == at::kDouble ? "float64" : "float32",
              ", got NaN or infinity in row ", place.back(),
              place.size() > 1 ? c10::str(" of item ", place.slice(0, place.size() - 1)) : "");
}

void check_index_range(Named indices, int64_t rows) {
  const at::Tensor& values = indices.tensor;
  for (const int64_t index : std::span(values.const_data_ptr<int64_t>(), values.numel())) {
    TORCH_CHECK(index >= -1 && index < rows, indices.name, " must be -1 (padding) or within [0, ",
                rows, "), got ", index);
  }
}

}  // namespace torch_knn
