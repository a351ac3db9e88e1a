#include <cmath>

#include "ops/umap/arguments.h"
#include "ops/umap/incidence.h"
#include "support/dispatch.h"

namespace torch_knn::umap {
namespace {

// How far apart each edge's labels are, where half of their whole range is 1.
at::Tensor ordinal_gaps(const Incidence& graph, const at::Tensor& labels) {
  const at::Tensor ranks = labels.to(at::kDouble);
  const at::Tensor highest = at::constant_pad_nd(ranks, {0, 1}, -kInfinity<double>).max();
  const at::Tensor range = highest - at::constant_pad_nd(ranks, {0, 1}, kInfinity<double>).min();
  const at::Tensor sides = graph.at_sides(ranks);
  return 2 * (sides[0] - sides[1]).abs() / range.masked_fill(range.le(0), 1);
}

// The factors are umap-learn's.
at::Tensor supervise(const at::Tensor& edge_index, const at::Tensor& weights,
                     const at::Tensor& labels, double target_weight,
                     std::string_view target_metric) {
  check_edges(edge_index, weights);
  check_same_device({"labels", labels}, {"edge_index", edge_index});
  const bool is_ordinal = target_metric == "ordinal";
  TORCH_CHECK(is_ordinal || target_metric == "categorical",
              "target_metric must be 'categorical' or 'ordinal', got '", target_metric, "'");
  if (!is_ordinal || !labels.is_floating_point()) check_integer({"labels", labels});
  TORCH_CHECK(labels.dim() == 1, "labels must have shape [vertices], got ", labels.sym_sizes());
  check_share("target_weight", target_weight);

  const Incidence graph(edge_index, labels.sym_size(0));
  const double steepness = target_weight < 1 ? 2.5 / (1 - target_weight) : 1e12;
  at::Tensor exponents;
  if (is_ordinal) {
    exponents = steepness * ordinal_gaps(graph, labels);
  } else {
    const at::Tensor sides = graph.at_sides(labels, -1);
    exponents =
        (steepness * sides[0].ne(sides[1]).to(at::kDouble)).masked_fill(sides.eq(-1).any(0), 1);
  }
  return either_side(graph.held(weights.to(at::kDouble) * (-exponents).exp()))
      .masked_fill(graph.is_broken(), kNaN<double>)
      .to(working_dtype({"weights", weights}, {"weights", weights}));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_composite<&supervise>(
      library,
      "umap_supervise(Tensor edge_index, Tensor weights, Tensor labels, "
      "float target_weight=0.5, str target_metric='categorical') -> Tensor");
}

}  // namespace torch_knn::umap
