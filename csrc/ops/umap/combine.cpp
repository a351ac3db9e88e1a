// Two graphs of the same vertices as one, by the rules of fuzzy sets.

#include <cmath>

#include "ops/umap/arguments.h"
#include "ops/umap/incidence.h"
#include "support/dispatch.h"

namespace torch_knn::umap {
namespace {

// By default, an edge that a graph lacks counts there as half of its lightest, within these bounds.
// That is umap-learn's rule. At 0, an intersection would cut many vertices off.
constexpr double kLeastAbsent = 1e-8;
constexpr double kMostAbsent = 1e-4;
// A vertex's weights are evened out to sum to this: log2 of the default n_neighbors.
constexpr double kEvenSum = 3.9068905956085187;
constexpr int kEveningSteps = 12;
constexpr double kMostPower = 1e3;

// Each edge of either graph once, with its weight in both: 0 where it is absent.
struct Aligned {
  at::Tensor edge_index;
  at::Tensor first;
  at::Tensor second;
};

Aligned align(const at::Tensor& edge_index, const at::Tensor& first, const at::Tensor& second,
              const c10::SymInt& n) {
  const Incidence graph(edge_index, n);
  const at::Tensor is_absent = graph.is_padding() | (first + second).eq(0);
  const at::Tensor keys =
      (edge_index.amin(0) * int64_t{1ULL << 31U} + edge_index.amax(0)).masked_fill(is_absent, -1);
  const auto [sorted, order] = keys.sort(std::optional<bool>(true), 0, false);
  // The first graph's edge comes first, and takes over the other's weight.
  const at::Tensor is_repeat = at::constant_pad_nd(sorted, {1, 0}, -1).diff().eq(0);
  const at::Tensor is_padding = is_repeat | sorted.lt(0);
  const at::Tensor seconds = second.index_select(0, order);
  return {edge_index.index_select(1, order).masked_fill(is_padding, -1),
          first.index_select(0, order).masked_fill(is_padding, 0),
          (seconds + (seconds * is_repeat).roll(-1)).masked_fill(is_padding, 0)};
}

at::Tensor or_absent(const at::Tensor& weights, std::optional<double> given, double most) {
  const at::Tensor is_absent = weights.le(0);
  if (given) return weights.masked_fill(is_absent, *given);
  const at::Tensor lightest =
      at::constant_pad_nd(weights.masked_fill(is_absent, 1), {0, 1}, 1).min();
  return at::where(is_absent, (lightest / 2).clamp(kLeastAbsent, most), weights);
}

// Raises each vertex's sides to the power at which they sum to kEvenSum. The logarithm of the sum
// is convex in the power, so Newton's steps from 0 rise to it.
at::Tensor evened(const Incidence& graph, const at::Tensor& sides) {
  const at::Tensor is_absent = sides.le(0);
  const at::Tensor logs = sides.masked_fill(is_absent, 1).log();
  const auto raised = [&](const at::Tensor& of, const at::Tensor& powers) {
    return (graph.at_sides(powers) * of).exp().masked_fill(is_absent, 0);
  };
  at::Tensor powers = at::zeros_like(graph.sums(logs.detach()));
  for (int step = 1; step <= kEveningSteps; ++step) {
    // At the root, the last step alone has the whole derivative.
    const at::Tensor used = step < kEveningSteps ? logs.detach() : logs;
    const at::Tensor terms = raised(used, powers);
    const at::Tensor sum = graph.sums(terms).clamp_min(1);
    const at::Tensor slope = graph.sums(terms * used).clamp_max(-1e-30);
    powers = (powers - (sum / kEvenSum).log() * sum / slope).clamp(0, kMostPower);
  }
  return raised(logs, powers);
}

TensorPair combine(const at::Tensor& edge_index, const at::Tensor& weights,
                   const at::Tensor& other_edge_index, const at::Tensor& other_weights,
                   c10::SymInt n, std::string_view operation, double other_share, bool even_out,
                   std::optional<double> absent_weight) {
  check_edges(edge_index, weights);
  check_edges(other_edge_index, other_weights);
  check_same_device({"other_edge_index", other_edge_index}, {"edge_index", edge_index});
  TORCH_SYM_CHECK(n.sym_ge(0), "n must be at least 0, got ", n);
  check_count("n", n.maybe_as_int().value_or(0), 0);
  TORCH_CHECK(operation == "intersection" || operation == "union" || operation == "difference",
              "operation must be 'intersection', 'union' or 'difference', got '", operation, "'");
  check_share("other_share", other_share);
  check_share("absent_weight", absent_weight.value_or(0));

  const at::Tensor given = at::cat({edge_index.to(at::kLong), other_edge_index.to(at::kLong)}, 1);
  const auto [edges, first, second] = align(
      given, at::constant_pad_nd_symint(weights.to(at::kDouble), {0, other_weights.sym_size(0)}),
      at::constant_pad_nd_symint(other_weights.to(at::kDouble), {weights.sym_size(0), 0}), n);
  const bool is_union = operation == "union";
  const bool is_difference = operation == "difference";
  const at::Tensor left = or_absent(first, absent_weight, 1);
  const at::Tensor right =
      or_absent(is_difference ? 1 - second : second, absent_weight, is_union ? 1 : kMostAbsent);
  // The graph with the greater share keeps its weights, and the other's are flattened.
  const double odds =
      std::min(other_share, 1 - other_share) / std::max(other_share, 1 - other_share);
  const at::Tensor joined = is_union            ? left + right - left * right
                            : other_share < 0.5 ? left * right.pow(odds)
                                                : left.pow(odds) * right;

  const Incidence graph(edges, n);
  const at::Tensor sides = graph.held(is_difference ? joined.masked_fill(first.eq(0), 0) : joined);
  const at::Tensor result = either_side(even_out ? evened(graph, sides) : sides);
  return {edges, result.masked_fill(Incidence(given, n).is_broken().any(), kNaN<double>)
                     .to(working_dtype({"weights", weights}, {"other_weights", other_weights}))};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_composite<&combine>(
      library,
      "umap_combine(Tensor edge_index, Tensor weights, Tensor other_edge_index, "
      "Tensor other_weights, SymInt n, str operation='intersection', float other_share=0.5, "
      "bool even_out=False, float? absent_weight=None) -> (Tensor, Tensor)");
}

}  // namespace torch_knn::umap
