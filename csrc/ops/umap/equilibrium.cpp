// The operators of an equilibrium: their checks and derivatives. An isolated vertex takes no part,
// and stays at its anchor.

#include "ops/umap/balance.h"
#include "ops/umap/linked_graph.h"
#include "support/autograd_node.h"
#include "support/dispatch.h"

namespace torch_knn::umap {
namespace {

constexpr double kSingleTolerance = 1e-4;
constexpr double kDoubleTolerance = 1e-11;

// The settings travel as one list, in the order of BalanceSettings.
using Numbers = std::vector<double>;

BalanceSettings check_balance(const at::Tensor& layout, const at::Tensor& edge_index,
                              const at::Tensor& weights, at::ArrayRef<double> numbers) {
  check_graph(layout, edge_index, weights);
  check_working_dtype({"anchor", layout}, {"weights", weights});
  TORCH_CHECK(numbers.size() == 5, "settings must hold 5 numbers, got ", numbers.size());
  const BalanceSettings settings = {numbers[0], numbers[1], numbers[2], numbers[3], numbers[4], 0};
  check_forces(settings.a, settings.b, 0, settings.repulsion);
  check_positive("spring", settings.spring);
  check_positive("tolerance", settings.tolerance);
  return settings;
}

void check_step(Named step, Named of) {
  check_same_device(step, of);
  check_working_dtype(step, of);
  check_same_shape(step, of);
}

at::Tensor dense_like(const at::Tensor& tensor) {
  return at::empty_symint(tensor.sym_sizes(), tensor.options());
}

at::Tensor equilibrium_host(bool is_meta, const at::Tensor& anchor, const at::Tensor& edge_index,
                            const at::Tensor& weights, at::ArrayRef<double> numbers,
                            c10::SymInt seed) {
  BalanceSettings settings = check_balance(anchor, edge_index, weights, numbers);
  if (is_meta || anchor.numel() == 0) return dense_like(anchor);
  settings.seed = seed.expect_int();
  check_finite({"anchor", anchor});
  const LinkedGraph graph(edge_index, weights, anchor.size(0));
  const at::Tensor start = graph.part_of(anchor);
  if (graph.size() == 0) return dense_like(anchor).copy_(anchor);
  return graph.with_part(anchor,
                         Balance(graph.edge_index(), weights, start, settings).minimum(start));
}

TensorPair equilibrium_gradients_host(bool is_meta, const at::Tensor& upstream,
                                      const at::Tensor& layout, const at::Tensor& edge_index,
                                      const at::Tensor& weights, at::ArrayRef<double> numbers,
                                      c10::SymInt seed) {
  BalanceSettings settings = check_balance(layout, edge_index, weights, numbers);
  check_step({"upstream", upstream}, {"layout", layout});
  if (is_meta) return {dense_like(layout), dense_like(weights)};
  if (layout.numel() == 0) return {dense_like(layout), dense_like(weights).zero_()};
  settings.seed = seed.expect_int();
  const LinkedGraph graph(edge_index, weights, layout.size(0));
  if (graph.size() == 0) return {dense_like(layout).copy_(upstream), dense_like(weights).zero_()};
  const at::Tensor part = graph.part_of(layout);
  const auto [of_anchor, of_weights] =
      Balance(graph.edge_index(), weights, part, settings).gradients(part, graph.part_of(upstream));
  return {graph.with_part(upstream, of_anchor), of_weights};
}

at::Tensor equilibrium_tangent_host(bool is_meta, const at::Tensor& anchor_step,
                                    const at::Tensor& weight_step, const at::Tensor& layout,
                                    const at::Tensor& edge_index, const at::Tensor& weights,
                                    at::ArrayRef<double> numbers, c10::SymInt seed) {
  BalanceSettings settings = check_balance(layout, edge_index, weights, numbers);
  check_step({"anchor_step", anchor_step}, {"layout", layout});
  check_step({"weight_step", weight_step}, {"weights", weights});
  if (is_meta || layout.numel() == 0) return dense_like(layout);
  settings.seed = seed.expect_int();
  const LinkedGraph graph(edge_index, weights, layout.size(0));
  if (graph.size() == 0) return dense_like(layout).copy_(anchor_step);
  const at::Tensor part = graph.part_of(layout);
  const Balance balance(graph.edge_index(), weights, part, settings);
  return graph.with_part(anchor_step,
                         balance.tangent(part, graph.part_of(anchor_step), weight_step));
}

// Left alone, autograd would take a first derivative for a constant.
Tensors refusing_derivatives(Tensors inputs, Tensors results) {
  const auto refuse = [](const Derivative::Context&, const Tensors&, const auto&...) -> Tensors {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "UMAP's equilibrium has first derivatives only");
  };
  attach_derivative({"UmapEquilibriumBackwardBackward", refuse, refuse, /*reads_inputs=*/false},
                    {std::move(inputs), {}, {}}, results);
  return results;
}

// The inputs are the anchor and the weights, and the constants the layout and the edges.
template <OperatorName kName, class Result, class... Steps>
Result call_derivative(const Derivative::Context& context, const Steps&... steps) {
  const Numbers numbers = context.options[0].toDoubleVector();
  return call_operator<kName, Result>(steps..., context.saved[0], context.saved[1],
                                      context.inputs[1], at::ArrayRef<double>(numbers),
                                      context.options[1].toSymInt());
}

Tensors equilibrium_backward(const Derivative::Context& context, const Tensors& gradients,
                             const std::vector<bool>& /*needed*/) {
  const auto [of_anchor, of_weights] =
      call_derivative<"_umap_equilibrium_backward", TensorPair>(context, gradients[0]);
  return refusing_derivatives({context.inputs[0], context.inputs[1], gradients[0]},
                              {of_anchor, of_weights});
}

Tensors equilibrium_forward(const Derivative::Context& context, const Tensors& tangents) {
  return refusing_derivatives({context.inputs[0], context.inputs[1], tangents[0], tangents[1]},
                              {call_derivative<"_umap_equilibrium_tangent", at::Tensor>(
                                  context, tangents[0], tangents[1])});
}

at::Tensor equilibrium_autograd(const at::Tensor& anchor, const at::Tensor& edge_index,
                                const at::Tensor& weights, at::ArrayRef<double> numbers,
                                c10::SymInt seed) {
  at::Tensor layout = below_autograd([&] {
    return call_operator<"_umap_equilibrium">(anchor, edge_index, weights, numbers, seed);
  });
  attach_derivative({"UmapEquilibriumBackward", equilibrium_backward, equilibrium_forward},
                    {{anchor, weights}, {layout.detach(), edge_index}, {numbers.vec(), seed}},
                    {layout});
  return layout;
}

at::Tensor equilibrium(const at::Tensor& anchor, const at::Tensor& edge_index,
                       const at::Tensor& weights, double a, double b, double spring,
                       int64_t negatives, double repulsion, std::optional<double> tolerance,
                       c10::SymInt seed) {
  check_matrix({"anchor", anchor});
  check_edges(edge_index, weights);
  check_same_device({"edge_index", edge_index}, {"anchor", anchor});
  check_forces(a, b, negatives, repulsion);
  const at::ScalarType dtype = working_dtype({"anchor", anchor}, {"weights", weights});
  const Numbers numbers = {
      a, b, spring, static_cast<double>(negatives) * repulsion,
      tolerance.value_or(dtype == at::kDouble ? kDoubleTolerance : kSingleTolerance)};
  return call_operator<"_umap_equilibrium">(anchor.to(dtype), edge_index, weights.to(dtype),
                                            at::ArrayRef<double>(numbers), seed);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_composite<&equilibrium>(
      library,
      "umap_equilibrium(Tensor anchor, Tensor edge_index, Tensor weights, float a, float b, "
      "float spring=1.0, int negative_sample_rate=5, float repulsion_strength=1.0, "
      "float? tolerance=None, SymInt seed=0) -> Tensor");
  define_operator<&equilibrium_host, &equilibrium_autograd>(
      library,
      "_umap_equilibrium(Tensor anchor, Tensor edge_index, Tensor weights, float[] settings, "
      "SymInt seed) -> Tensor",
      /*is_captured=*/false);
  define_operator<&equilibrium_gradients_host>(
      library,
      "_umap_equilibrium_backward(Tensor upstream, Tensor layout, Tensor edge_index, "
      "Tensor weights, float[] settings, SymInt seed) -> (Tensor, Tensor)",
      /*is_captured=*/false);
  define_operator<&equilibrium_tangent_host>(
      library,
      "_umap_equilibrium_tangent(Tensor anchor_step, Tensor weight_step, Tensor layout, "
      "Tensor edge_index, Tensor weights, float[] settings, SymInt seed) -> Tensor",
      /*is_captured=*/false);
}

}  // namespace torch_knn::umap
