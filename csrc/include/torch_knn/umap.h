#pragma once

// UMAP. A graph is an edge_index [2, E] that lists each undirected edge once, with weights [E].
// An edge with an end of -1 is padding.

#include <ATen/core/Tensor.h>
#include <torch_knn/neighbors.h>

#include <optional>

namespace torch_knn {

struct FuzzyGraph {
  at::Tensor edge_index;
  at::Tensor weights;
};

// Embedded points are similar by 1 / (1 + a * distance^(2b)).
struct CurveParameters {
  double a;
  double b;
};

// The graph of knn_graph's result, differentiable in the distances.
TORCH_KNN_API FuzzyGraph umap_fuzzy_graph(const at::Tensor& distances, const at::Tensor& indices,
                                          double local_connectivity = 1.0,
                                          double set_op_mix_ratio = 1.0);

// New weights, weaker between different labels [n]. A categorical label of -1 is unknown. For
// labels that have an order, give "ordinal".
TORCH_KNN_API at::Tensor umap_supervise(const at::Tensor& edge_index, const at::Tensor& weights,
                                        const at::Tensor& labels, double target_weight = 0.5,
                                        std::string_view target_metric = "categorical");

// The "intersection", "union" or "difference" of two graphs of n vertices.
TORCH_KNN_API FuzzyGraph umap_combine(const at::Tensor& edge_index, const at::Tensor& weights,
                                      const at::Tensor& other_edge_index,
                                      const at::Tensor& other_weights, c10::SymInt n,
                                      std::string_view operation = "intersection",
                                      double other_share = 0.5, bool even_out = false,
                                      std::optional<double> absent_weight = {});

// The logarithm of each vertex's mean squared edge length, from distances [n, k] and their graph.
TORCH_KNN_API at::Tensor umap_local_radii(const at::Tensor& distances, const at::Tensor& edge_index,
                                          const at::Tensor& weights);

TORCH_KNN_API CurveParameters umap_curve_parameters(double min_dist = 0.1, double spread = 1.0);

// The weighted mean loss of the edges, differentiable in embedding [n, c] and in the weights.
TORCH_KNN_API at::Tensor umap_loss(const at::Tensor& embedding, const at::Tensor& edge_index,
                                   const at::Tensor& weights, double a, double b,
                                   int64_t negative_sample_rate = 5,
                                   double repulsion_strength = 1.0, const OptionalSeed& seed = {});

// Edges [2, n_edges], drawn by weight and in either direction.
TORCH_KNN_API at::Tensor umap_sample_edges(const at::Tensor& edge_index, const at::Tensor& weights,
                                           c10::SymInt n_edges, const OptionalSeed& seed = {});

// The mean loss of sampled edges, from the embeddings [E, c] of their ends.
TORCH_KNN_API at::Tensor umap_edge_loss(const at::Tensor& head, const at::Tensor& tail, double a,
                                        double b, int64_t negative_sample_rate = 5,
                                        double repulsion_strength = 1.0,
                                        const OptionalSeed& seed = {});

// Starting positions [n, n_components] from the graph's Laplacian.
TORCH_KNN_API at::Tensor umap_spectral_init(const at::Tensor& edge_index, const at::Tensor& weights,
                                            c10::SymInt n, int64_t n_components = 2,
                                            c10::SymInt seed = 0);

// The positions that stochastic descent reaches from embedding [n, c]. With the data's local radii
// [n], it is densMAP.
TORCH_KNN_API at::Tensor umap_optimize_layout(
    const at::Tensor& embedding, const at::Tensor& edge_index, const at::Tensor& weights, double a,
    double b, int64_t n_epochs = 200, double learning_rate = 1.0, int64_t negative_sample_rate = 5,
    double repulsion_strength = 1.0, c10::SymInt seed = 0,
    std::string_view output_metric = "euclidean", const OptionalTensor& radii = {},
    double dens_lambda = 2.0, double dens_frac = 0.3, double dens_var_shift = 0.1);

// The layout at which UMAP's forces balance a spring to anchor [n, c]. It has first derivatives in
// the anchor and in the weights.
TORCH_KNN_API at::Tensor umap_equilibrium(const at::Tensor& anchor, const at::Tensor& edge_index,
                                          const at::Tensor& weights, double a, double b,
                                          double spring = 1.0, int64_t negative_sample_rate = 5,
                                          double repulsion_strength = 1.0,
                                          std::optional<double> tolerance = {},
                                          c10::SymInt seed = 0);

// UMAP of x [n, d] in one call, differentiable in x. Without an anchor, an ordinary fit gives one.
TORCH_KNN_API at::Tensor umap_embed(const at::Tensor& x, int64_t n_neighbors = 15,
                                    int64_t n_components = 2, std::string_view metric = "euclidean",
                                    double min_dist = 0.1, double spread = 1.0,
                                    const OptionalTensor& anchor = {}, double spring = 1.0,
                                    std::optional<double> tolerance = {}, c10::SymInt seed = 0);

// Positions for new rows, from knn's result against the rows of a fitted embedding [n, c]. They are
// differentiable in the distances. `residuals` are the embedding less this result for the fitted
// rows themselves; with them, those rows get their fitted positions.
TORCH_KNN_API at::Tensor umap_transform(const at::Tensor& distances, const at::Tensor& indices,
                                        const at::Tensor& embedding, double a, double b,
                                        const std::optional<at::Tensor>& residuals = {});

}  // namespace torch_knn
