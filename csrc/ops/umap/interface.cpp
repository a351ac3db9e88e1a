// The functions of <torch_knn/umap.h>, which only call their operators.

#include <torch_knn/umap.h>

#include "support/dispatch.h"

namespace torch_knn {

CurveParameters umap_curve_parameters(double min_dist, double spread) {
  return std::make_from_tuple<CurveParameters>(
      call_operator<"umap_curve_parameters", std::tuple<double, double>>(min_dist, spread));
}

FuzzyGraph umap_fuzzy_graph(const at::Tensor& distances, const at::Tensor& indices,
                            double local_connectivity, double set_op_mix_ratio) {
  return std::make_from_tuple<FuzzyGraph>(call_operator<"umap_fuzzy_graph", TensorPair>(
      distances, indices, local_connectivity, set_op_mix_ratio));
}

at::Tensor umap_supervise(const at::Tensor& edge_index, const at::Tensor& weights,
                          const at::Tensor& labels, double target_weight,
                          std::string_view target_metric) {
  return call_operator<"umap_supervise">(edge_index, weights, labels, target_weight, target_metric);
}

FuzzyGraph umap_combine(const at::Tensor& edge_index, const at::Tensor& weights,
                        const at::Tensor& other_edge_index, const at::Tensor& other_weights,
                        c10::SymInt n, std::string_view operation, double other_share,
                        bool even_out, std::optional<double> absent_weight) {
  return std::make_from_tuple<FuzzyGraph>(call_operator<"umap_combine", TensorPair>(
      edge_index, weights, other_edge_index, other_weights, n, operation, other_share, even_out,
      absent_weight));
}

at::Tensor umap_local_radii(const at::Tensor& distances, const at::Tensor& edge_index,
                            const at::Tensor& weights) {
  return call_operator<"umap_local_radii">(distances, edge_index, weights);
}

at::Tensor umap_spectral_init(const at::Tensor& edge_index, const at::Tensor& weights,
                              c10::SymInt n, int64_t n_components, c10::SymInt seed) {
  return call_operator<"umap_spectral_init">(edge_index, weights, n, n_components, seed);
}

at::Tensor umap_optimize_layout(const at::Tensor& embedding, const at::Tensor& edge_index,
                                const at::Tensor& weights, double a, double b, int64_t n_epochs,
                                double learning_rate, int64_t negative_sample_rate,
                                double repulsion_strength, c10::SymInt seed,
                                std::string_view output_metric, const OptionalTensor& radii,
                                double dens_lambda, double dens_frac, double dens_var_shift) {
  return call_operator<"umap_optimize_layout">(
      embedding, edge_index, weights, a, b, n_epochs, learning_rate, negative_sample_rate,
      repulsion_strength, seed, output_metric, radii, dens_lambda, dens_frac, dens_var_shift);
}

at::Tensor umap_equilibrium(const at::Tensor& anchor, const at::Tensor& edge_index,
                            const at::Tensor& weights, double a, double b, double spring,
                            int64_t negative_sample_rate, double repulsion_strength,
                            std::optional<double> tolerance, c10::SymInt seed) {
  return call_operator<"umap_equilibrium">(anchor, edge_index, weights, a, b, spring,
                                           negative_sample_rate, repulsion_strength, tolerance,
                                           seed);
}

at::Tensor umap_embed(const at::Tensor& x, int64_t n_neighbors, int64_t n_components,
                      std::string_view metric, double min_dist, double spread,
                      const OptionalTensor& anchor, double spring, std::optional<double> tolerance,
                      c10::SymInt seed) {
  return call_operator<"umap_embed">(x, n_neighbors, n_components, metric, min_dist, spread, anchor,
                                     spring, tolerance, seed);
}

at::Tensor umap_loss(const at::Tensor& embedding, const at::Tensor& edge_index,
                     const at::Tensor& weights, double a, double b, int64_t negative_sample_rate,
                     double repulsion_strength, const OptionalSeed& seed) {
  return call_operator<"umap_loss">(embedding, edge_index, weights, a, b, negative_sample_rate,
                                    repulsion_strength, seed);
}

at::Tensor umap_edge_loss(const at::Tensor& head, const at::Tensor& tail, double a, double b,
                          int64_t negative_sample_rate, double repulsion_strength,
                          const OptionalSeed& seed) {
  return call_operator<"umap_edge_loss">(head, tail, a, b, negative_sample_rate, repulsion_strength,
                                         seed);
}

at::Tensor umap_sample_edges(const at::Tensor& edge_index, const at::Tensor& weights,
                             c10::SymInt n_edges, const OptionalSeed& seed) {
  return call_operator<"umap_sample_edges">(edge_index, weights, n_edges, seed);
}

at::Tensor umap_transform(const at::Tensor& distances, const at::Tensor& indices,
                          const at::Tensor& embedding, double a, double b,
                          const std::optional<at::Tensor>& residuals) {
  return call_operator<"umap_transform">(distances, indices, embedding, a, b, residuals);
}

}  // namespace torch_knn
