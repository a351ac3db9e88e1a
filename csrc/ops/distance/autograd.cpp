#include <ATen/TensorOperators.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

#include "ops/distance/distance.h"
#include "ops/distance/formulas.h"
#include "support/autograd_node.h"

namespace torch_knn {
namespace {

// Both operators keep the same context: inputs start with the query and the corpus, the constants
// are the indices and the distances, and options start with the metric and p.
using Context = Derivative::Context;

PairFormulas formulas_of(const Context& context) {
  return {context.inputs[0], context.inputs[1], context.saved[0], context.saved[1],
          parse_metric(context.options[0].toStringView())};
}

TensorPair gradients_of(const Context& context, const at::Tensor& upstream,
                        std::array<bool, 2> wanted) {
  return call_pair_gradients(upstream, context.inputs[0], context.inputs[1], context.saved[0],
                             context.saved[1], context.options[0].toStringView(),
                             context.options[1].toDouble(), wanted);
}

constexpr Derivative kDistanceDerivative = {
    "NeighborDistanceBackward",
    [](const Context& context, const Tensors& gradients, const std::vector<bool>& wanted) {
      const auto [query, corpus] = gradients_of(context, gradients[0], {wanted[0], wanted[1]});
      return Tensors{query, corpus};
    },
    [](const Context& context, const Tensors& tangents) {
      return Tensors{formulas_of(context).slope(tangents[0], tangents[1])};
    }};

// The backward operator's third input is the upstream gradient, and its third and fourth options
// say which of its outputs were wanted.
std::array<bool, 2> computed_sides(const Context& context) {
  return {context.options[2].toBool(), context.options[3].toBool()};
}

constexpr Derivative kGradientDerivative = {
    "NeighborDistanceBackwardBackward",
    [](const Context& context, const Tensors& gradients, const std::vector<bool>& wanted) {
      const auto step = [&](size_t side) {
        return computed_sides(context).at(side) && gradients[side].defined()
                   ? gradients[side]
                   : at::zeros_like(context.inputs[side]);
      };
      const PairFormulas formulas = formulas_of(context);
      Tensors results(3);
      if (wanted[0] || wanted[1]) {
        std::tie(results[0], results[1]) = formulas.curvature(context.inputs[2], step(0), step(1));
      }
      if (wanted[2]) results[2] = formulas.slope(step(0), step(1));
      return results;
    },
    [](const Context& context, const Tensors& tangents) {
      const std::array<bool, 2> computed = computed_sides(context);
      const auto [query, corpus] = gradients_of(context, tangents[2], computed);
      const auto [query_bend, corpus_bend] =
          formulas_of(context).curvature(context.inputs[2], tangents[0], tangents[1]);
      return Tensors{computed[0] ? query + query_bend : query,
                     computed[1] ? corpus + corpus_bend : corpus};
    }};

at::Tensor pair_distance_autograd(const at::Tensor& query, const at::Tensor& corpus,
                                  const at::Tensor& indices, std::string_view metric, double p,
                                  const OptionalTensor& measured) {
  at::Tensor distances;
  {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    distances = call_pair_distance(query, corpus, indices, metric, p, measured);
  }
  if (is_differentiated({query, corpus})) {
    attach_derivative(kDistanceDerivative,
                      {{query, corpus}, {indices, distances.detach()}, {metric, p}}, {distances});
  }
  return distances;
}

TensorPair pair_gradients_autograd(const at::Tensor& upstream, const at::Tensor& query,
                                   const at::Tensor& corpus, const at::Tensor& indices,
                                   const at::Tensor& distances, std::string_view metric, double p,
                                   std::array<bool, 2> wanted) {
  TensorPair gradients;
  {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    gradients = call_pair_gradients(upstream, query, corpus, indices, distances, metric, p, wanted);
  }
  if (is_differentiated({query, corpus, upstream})) {
    attach_derivative(kGradientDerivative,
                      {{query, corpus, upstream},
                       {indices, distances.detach()},
                       {metric, p, wanted[0], wanted[1]}},
                      {std::get<0>(gradients), std::get<1>(gradients)});
  }
  return gradients;
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_knn, Autograd, library) {
  library.impl("_neighbor_distance", TORCH_FN(pair_distance_autograd));
  library.impl("_neighbor_distance_backward", TORCH_FN(pair_gradients_autograd));
}

}  // namespace torch_knn
