#include "ops/distance/distance.h"
#include "ops/distance/formulas.h"
#include "support/autograd_node.h"
#include "support/dispatch.h"

namespace torch_knn {
namespace {

// Both operators keep the same context: inputs start with the query and the corpus, the constants
// are the distances and any indices, and options start with the metric and p. Gradients are
// of the working dtype, and autograd rounds them to that of a narrow input.
using Context = Derivative::Context;

Tensors constants_of(const at::Tensor& distances, const OptionalTensor& indices) {
  return indices ? Tensors{distances.detach(), *indices} : Tensors{distances.detach()};
}

OptionalTensor indices_in(const Context& context) {
  return context.saved.size() > 1 ? OptionalTensor(context.saved[1]) : std::nullopt;
}

std::unique_ptr<DistanceFormulas> formulas_of(const Context& context) {
  return DistanceFormulas::of(
      context.inputs[0], context.inputs[1], indices_in(context), context.saved[0],
      parse_metric(context.options[0].toStringView(), context.options[1].toDouble()));
}

TensorPair gradients_of(const Context& context, const at::Tensor& upstream, Wanted wanted) {
  return call_operator<"_neighbor_distance_backward", TensorPair>(
      upstream, context.inputs[0], context.inputs[1], indices_in(context), context.saved[0],
      context.options[0].toStringView(), context.options[1].toDouble(),
      static_cast<int64_t>(wanted));
}

// The third option of the distances says whether query and corpus are one tensor.
Tensors distance_backward(const Context& context, const Tensors& gradients,
                          const std::vector<bool>& needed) {
  Wanted wanted = needed[0] ? Wanted::Query : Wanted::Corpus;
  if (needed[0] && needed[1]) wanted = context.options[2].toBool() ? Wanted::Sum : Wanted::Both;
  const auto [query, corpus] = gradients_of(context, gradients[0], wanted);
  return {fills_result(wanted, 0) ? query : at::Tensor(),
          fills_result(wanted, 1) ? corpus : at::Tensor()};
}

Tensors distance_forward(const Context& context, const Tensors& tangents) {
  return {formulas_of(context)->slope(tangents[0], tangents[1])};
}

// The third input of the gradients is the upstream gradient, and their third option is `wanted`.
Wanted wanted_in(const Context& context) { return static_cast<Wanted>(context.options[2].toInt()); }

Tensors gradients_backward(const Context& context, const Tensors& gradients,
                           const std::vector<bool>& needed) {
  const Wanted wanted = wanted_in(context);
  const auto step = [&](size_t result) {
    return fills_result(wanted, result) && gradients[result].defined()
               ? gradients[result]
               : at::zeros_like(context.inputs[result]);
  };
  const at::Tensor query_step = step(0);
  const at::Tensor corpus_step = wanted == Wanted::Sum ? query_step : step(1);
  const auto formulas = formulas_of(context);
  Tensors results(3);
  if (needed[0] || needed[1]) {
    std::tie(results[0], results[1]) =
        formulas->curvature(context.inputs[2], query_step, corpus_step);
  }
  if (needed[2]) results[2] = formulas->slope(query_step, corpus_step);
  return results;
}

Tensors gradients_forward(const Context& context, const Tensors& tangents) {
  const Wanted wanted = wanted_in(context);
  const auto [first, second] = gradients_of(context, tangents[2], wanted);
  const auto [query, corpus] =
      formulas_of(context)->curvature(context.inputs[2], tangents[0], tangents[1]);
  if (wanted == Wanted::Sum) return {first + query + corpus, second};
  return {fills_result(wanted, 0) ? first + query : first,
          fills_result(wanted, 1) ? second + corpus : second};
}

}  // namespace

at::Tensor pair_distance_autograd(const at::Tensor& query, const at::Tensor& corpus,
                                  const OptionalTensor& indices, std::string_view metric,
                                  double p) {
  at::Tensor distances =
      below_autograd([&] { return call_pair_distance(query, corpus, indices, metric, p); });
  attach_distance_derivative(query, corpus, indices, distances, metric, p);
  return distances;
}

TensorPair pair_gradients_autograd(const at::Tensor& upstream, const at::Tensor& query,
                                   const at::Tensor& corpus, const OptionalTensor& indices,
                                   const at::Tensor& distances, std::string_view metric, double p,
                                   int64_t wanted) {
  TensorPair gradients = below_autograd([&] {
    return call_operator<"_neighbor_distance_backward", TensorPair>(
        upstream, query, corpus, indices, distances, metric, p, wanted);
  });
  if (is_differentiated({query, corpus, upstream})) {
    attach_derivative(
        {"NeighborDistanceBackwardBackward", gradients_backward, gradients_forward},
        {{query, corpus, upstream}, constants_of(distances, indices), {metric, p, wanted}},
        {std::get<0>(gradients), std::get<1>(gradients)});
  }
  return gradients;
}

void attach_distance_derivative(const at::Tensor& query, const at::Tensor& corpus,
                                const OptionalTensor& indices, const at::Tensor& distances,
                                std::string_view metric, double p) {
  if (!is_differentiated({query, corpus})) return;
  attach_derivative(
      {"NeighborDistanceBackward", distance_backward, distance_forward},
      {{query, corpus}, constants_of(distances, indices), {metric, p, query.is_same(corpus)}},
      {distances});
}

}  // namespace torch_knn
