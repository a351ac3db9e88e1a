#include "ops/umap/arguments.h"

#include "support/batch_layout.h"
#include "support/parallel_for.h"

namespace torch_knn::umap {

void check_positive(const char* name, double value) {
  TORCH_CHECK(value > 0 && value <= kLargest<float>, name, " must be positive and finite, got ",
              value);
}

void check_not_negative(const char* name, double value) {
  TORCH_CHECK(value >= 0 && value <= kLargest<float>, name,
              " must be finite and not negative, got ", value);
}

void check_share(const char* name, double value) {
  TORCH_CHECK(value >= 0 && value <= 1, name, " must be within [0, 1], got ", value);
}

void check_curve(double a, double b) {
  check_positive("a", a);
  check_positive("b", b);
}

void check_forces(double a, double b, int64_t negative_sample_rate, double repulsion_strength) {
  check_curve(a, b);
  check_count("negative_sample_rate", negative_sample_rate, 0, kMaxSetting);
  check_not_negative("repulsion_strength", repulsion_strength);
}

void check_floating(Named argument) {
  check_dense(argument);
  TORCH_CHECK(argument.tensor.is_floating_point() && argument.tensor.element_size() > 1,
              argument.name, " must be float32, float64, float16 or bfloat16, got ",
              argument.tensor.scalar_type());
}

void check_matrix(Named argument) {
  check_floating(argument);
  TORCH_CHECK(argument.tensor.dim() == 2, argument.name, " must have shape [rows, columns], got ",
              argument.tensor.sym_sizes());
  check_rows(argument, argument);
}

void check_neighbors(const at::Tensor& distances, const at::Tensor& indices) {
  check_matrix({"distances", distances});
  check_same_device({"indices", indices}, {"distances", distances});
  check_integer({"indices", indices});
  check_same_shape({"indices", indices}, {"distances", distances});
}

void check_edges(const at::Tensor& edge_index, const at::Tensor& weights) {
  check_dense({"edge_index", edge_index});
  check_integer({"edge_index", edge_index});
  TORCH_CHECK(edge_index.dim() == 2 && edge_index.sym_size(0) == 2,
              "edge_index must have shape [2, edges], got ", edge_index.sym_sizes());
  check_same_device({"weights", weights}, {"edge_index", edge_index});
  check_floating({"weights", weights});
  TORCH_CHECK(weights.dim() == 1, "weights must have shape [edges], got ", weights.sym_sizes());
  TORCH_SYM_CHECK(weights.sym_size(0).sym_eq(edge_index.sym_size(1)),
                  "weights must have one value for each edge (", edge_index.sym_size(1), "), got ",
                  weights.sym_size(0));
}

void check_graph(const at::Tensor& embedding, const at::Tensor& edge_index,
                 const at::Tensor& weights) {
  check_matrix({"embedding", embedding});
  check_edges(edge_index, weights);
  check_same_device({"edge_index", edge_index}, {"embedding", embedding});
}

EdgeList::EdgeList(const at::Tensor& edge_index, const at::Tensor& weights, int64_t vertices)
    : edge_index_(edge_index.to(at::kLong).contiguous()),
      weights_(weights.to(working_dtype({"weights", weights}, {"weights", weights})).contiguous()),
      vertices_(vertices) {
  if (!edge_index_.is_cpu()) return;
  check_index_range({"edge_index", edge_index_}, vertices);
  check_weights(/*allows_nan=*/true);
}

void EdgeList::check_values() const {
  if (!edge_index_.is_cpu() && edge_index_.numel() > 0) {
    const auto [least, greatest] = edge_index_.aminmax();
    check_index_range({"edge_index", at::stack({least, greatest}).cpu()}, vertices_);
  }
  check_weights(/*allows_nan=*/false);
}

void EdgeList::check_weights(bool allows_nan) const {
  const Buffer<int64_t> first(weights_, 1);
  visit_dtype(weights_, [&]<class T>(T) {
    parallel_reduce(weights_, weights_.numel(),
                    FirstBadWeight<T>{view<T>(), allows_nan, first.data()});
  });
  const int64_t edge = first.read_first();
  if (edge >= weights_.numel()) return;
  const auto weight = weights_[edge].item<double>();
  TORCH_CHECK(
      false, "weights must be finite and not negative, got ", weight, " at edge ", edge,
      std::isnan(weight) ? ". A row with NaN or infinity in the data gives such a weight." : "");
}

}  // namespace torch_knn::umap
