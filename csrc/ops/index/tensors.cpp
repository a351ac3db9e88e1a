#include "ops/index/tensors.h"

#include <algorithm>
#include <array>

namespace torch_knn {
namespace {

// Positions in these are stored in headers.
constexpr std::array<std::string_view, 4> kMetricNames = {"euclidean", "sqeuclidean", "cosine",
                                                          "inner_product"};
constexpr std::array kMetrics = {Metric::Euclidean, Metric::SqEuclidean, Metric::Cosine,
                                 Metric::InnerProduct};

}  // namespace

Metric parse_index_metric(std::string_view name) {
  const auto* found = std::ranges::find(kMetricNames, name == "l2" ? "euclidean" : name);
  TORCH_CHECK(found != kMetricNames.end(),
              "metric must be euclidean, sqeuclidean, cosine or inner_product for an index, got '",
              name, "'");
  return {kMetrics.at(found - kMetricNames.begin()), 0};
}

int64_t metric_code(Metric metric) {
  return std::ranges::find(kMetrics, metric.kind) - kMetrics.begin();
}

void check_header(int64_t format, int64_t stored_metric, Metric metric) {
  TORCH_CHECK(format >= 1 && format <= kIndexFormat, "the index has format ", format,
              ", and this torch_knn reads formats up to ", kIndexFormat,
              format > kIndexFormat ? ". It needs a newer torch_knn." : "");
  const bool is_known = stored_metric >= 0 && stored_metric < std::ssize(kMetrics);
  TORCH_CHECK(stored_metric == metric_code(metric), "the index must have metric ",
              kMetricNames.at(metric_code(metric)), ", got ",
              is_known ? kMetricNames.at(stored_metric) : "an unknown one");
}

void check_own_header(bool has_its_shape) {
  TORCH_CHECK(has_its_shape,
              "the index is inconsistent: its header is that of an index of another size. If "
              "load_state_dict has failed, load the model again.");
}

void check_parts(IndexParts parts, at::TensorList tensors) {
  TORCH_CHECK(tensors.size() == parts.size(), "index must be a list of ", parts.size(),
              " tensors, got ", tensors.size());
  for (size_t i = 0; i < parts.size(); ++i) {
    const auto [name, dtype, rank] = parts[i];
    const at::Tensor& tensor = tensors[i];
    check_same_device({name, tensor}, {"the index's header", tensors[0]});
    TORCH_CHECK(tensor.scalar_type() == dtype && tensor.dim() == rank, "the index's ", name,
                " must be ", dtype, " with ", rank, " dimensions, got ", tensor.scalar_type(),
                " of shape ", tensor.sym_sizes());
  }
}

void check_part_shape(const char* name, const at::Tensor& part, c10::SymIntArrayRef shape) {
  const c10::SymIntArrayRef own = part.sym_sizes();
  for (size_t i = 0; i < shape.size(); ++i) {
    TORCH_SYM_CHECK(own[i].sym_eq(shape[i]), "the index's ", name, " must have shape ", shape,
                    ", got ", own);
  }
}

void check_index_width(Named rows, const c10::SymInt& width) {
  TORCH_SYM_CHECK(rows.tensor.sym_size(-1).sym_eq(width), rows.name,
                  " must have as many columns as the index (", width, "), got ",
                  rows.tensor.sym_size(-1));
}

void check_parts_dense(IndexParts parts, at::TensorList tensors) {
  for (size_t i = 0; i < parts.size(); ++i) {
    TORCH_CHECK(tensors[i].is_contiguous() &&
                    reinterpret_cast<uintptr_t>(tensors[i].const_data_ptr()) % 16 == 0,
                "the index's ", parts[i].name,
                " must be contiguous and start on 16 bytes, got a view that is not");
  }
}

void check_consistent(const at::Tensor& holds, const char* otherwise) {
  TORCH_CHECK(holds.all().item<bool>(), "the index is inconsistent: ", otherwise);
}

std::vector<at::Tensor> dense_copies(at::TensorList tensors) {
  std::vector<at::Tensor> copies;
  for (const at::Tensor& tensor : tensors) {
    copies.push_back(tensor.clone(at::MemoryFormat::Contiguous));
  }
  return copies;
}

at::Tensor checked_rows(const at::Tensor& x) {
  check_dense({"x", x});
  TORCH_CHECK(x.dim() == 2 && x.size(1) > 0,
              "x must have shape [rows, columns], with at least 1 column, got ", x.sizes());
  check_rows({"x", x}, {"x", x});
  working_dtype({"x", x}, {"x", x});
  at::Tensor rows = x.to(at::kFloat).contiguous();
  check_finite({"x", rows});
  return rows;
}

}  // namespace torch_knn
