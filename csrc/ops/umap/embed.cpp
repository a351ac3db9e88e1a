// UMAP in one differentiable call.

#include <torch_knn/graphs.h>
#include <torch_knn/umap.h>

#include "ops/umap/linked_graph.h"
#include "support/dispatch.h"

namespace torch_knn::umap {
namespace {

// Small data is cheap, and gains from a longer descent.
int64_t default_epochs(int64_t rows) { return rows <= 10'000 ? 500 : 200; }

// An ordinary fit of the vertices that have edges. The others lie at the origin.
at::Tensor fit_host(bool is_meta, const at::Tensor& edge_index, const at::Tensor& weights,
                    c10::SymInt vertices, int64_t n_components, double a, double b,
                    c10::SymInt seed) {
  check_edges(edge_index, weights);
  check_count("n", vertices.maybe_as_int().value_or(0), 0);
  check_count("n_components", n_components, 1, kMaxSetting);
  at::Tensor layout =
      at::empty_symint({std::move(vertices), n_components}, weights.options().dtype(at::kFloat));
  if (is_meta) return layout;
  const LinkedGraph graph(edge_index, weights, layout.size(0));
  const at::Tensor start =
      umap_spectral_init(graph.edge_index(), weights, graph.size(), n_components, seed);
  const at::Tensor fitted = umap_optimize_layout(start, graph.edge_index(), weights, a, b,
                                                 default_epochs(graph.size()), 1, 5, 1, seed);
  return graph.with_part(layout.zero_(), fitted.to(at::kFloat));
}

// For each row, the first that equals it. `own` numbers the rows.
at::Tensor first_copies(const at::Tensor& x, const at::Tensor& own) {
  const char* metric = x.scalar_type() == at::kBool ? "hamming" : "sqeuclidean";
  const at::Tensor nearest = knn(x, x, 1, metric).indices.squeeze(1).clamp_min(0);
  return at::where(x.index_select(0, nearest).eq(x).all(1), nearest, own);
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
  // Copies of a row would fill one another's neighbour lists. Masked, they get no edges, and no
  // size depends on the data.
  const at::Tensor own = at::arange(rows, x.options().dtype(at::kLong));
  const at::Tensor originals = first_copies(x.detach(), own);
  const auto [distances, indices] =
      knn_graph(x, rows.min(n_neighbors - 1), metric, 2, {}, originals.eq(own));
  const auto [edge_index, weights] = umap_fuzzy_graph(distances, indices);
  const at::Tensor start = anchor ? *anchor
                                  : call_operator<"_umap_fit">(edge_index, weights.detach(), rows,
                                                               n_components, a, b, seed);
  return umap_equilibrium(start, edge_index, weights, a, b, spring, 5, 1, tolerance, seed)
      .index_select(0, originals);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_composite<&embed>(
      library,
      "umap_embed(Tensor x, int n_neighbors=15, int n_components=2, str metric='euclidean', "
      "float min_dist=0.1, float spread=1.0, Tensor? anchor=None, float spring=1.0, "
      "float? tolerance=None, SymInt seed=0) -> Tensor");
  define_operator<&fit_host>(
      library,
      "_umap_fit(Tensor edge_index, Tensor weights, SymInt n, int n_components, float a, float b, "
      "SymInt seed) -> Tensor",
      /*is_captured=*/false);
}

}  // namespace torch_knn::umap
