// UMAP in one differentiable call.

#include <torch_knn/graphs.h>
#include <torch_knn/umap.h>

#include "ops/umap/arguments.h"
#include "support/dispatch.h"

namespace torch_knn::umap {
namespace {

// Small data is cheap, and gains from a longer descent.
int64_t default_epochs(const c10::SymInt& rows) {
  return rows.sym_le(10'000).guard_bool(__FILE__, __LINE__) ? 500 : 200;
}

at::Tensor embed(const at::Tensor& x, int64_t n_neighbors, int64_t n_components,
                 std::string_view metric, double min_dist, double spread,
                 const OptionalTensor& anchor, double spring, std::optional<double> tolerance,
                 c10::SymInt seed) {
  check_dense({"x", x});
  TORCH_CHECK(x.dim() == 2, "x must have shape [rows, columns], got ", x.sym_sizes());
  check_count("n_neighbors", n_neighbors, 2);
  check_count("n_components", n_components, 1, kMaxSetting);
  TORCH_CHECK(metric != "inner_product",
              "metric must be a distance for UMAP, got 'inner_product'. Try 'cosine'.");
  const c10::SymInt rows = x.sym_size(0);
  if (anchor) {
    check_matrix({"anchor", *anchor});
    check_same_device({"anchor", *anchor}, {"x", x});
    TORCH_SYM_CHECK(
        anchor->sym_size(0).sym_eq(rows).sym_and(anchor->sym_size(1).sym_eq(n_components)),
        "anchor must have shape [", rows, ", ", n_components, "], got ", anchor->sym_sizes());
  }
  const auto [a, b] = umap_curve_parameters(min_dist, spread);
  const auto [distances, indices] = knn_graph(x, rows.min(n_neighbors - 1), metric);
  const auto [edge_index, weights] = umap_fuzzy_graph(distances, indices);
  const auto fit = [&](const at::Tensor& edges, const at::Tensor& constants, double scale,
                       double power) {
    const at::Tensor start = umap_spectral_init(edges, constants, rows, n_components, seed);
    return umap_optimize_layout(start, edges, constants, scale, power, default_epochs(rows), 1, 5,
                                1, seed);
  };
  return umap_equilibrium(anchor ? *anchor : fit(edge_index, weights.detach(), a, b), edge_index,
                          weights, a, b, spring, 5, 1, tolerance, seed);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_composite<&embed>(
      library,
      "umap_embed(Tensor x, int n_neighbors=15, int n_components=2, str metric='euclidean', "
      "float min_dist=0.1, float spread=1.0, Tensor? anchor=None, float spring=1.0, "
      "float? tolerance=None, SymInt seed=0) -> Tensor");
}

}  // namespace torch_knn::umap
