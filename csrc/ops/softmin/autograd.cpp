#include "ops/softmin/formulas.h"
#include "support/autograd_node.h"

namespace torch_knn {
namespace {

// Both operators keep the same context. The inputs are a call's four, and for the gradients the
// upstream gradient. The constants are the states and the labels that were given.
using Context = Derivative::Context;

enum Option : uint8_t {
  kMetric,
  kSameGroup,
  kExcludeDiagonal,
  kGivenLabels,
  kIsOneTensor,
  kWanted
};

constexpr size_t kUpstreamInput = 4;

Context context_of(const SoftminCall& call, const at::Tensor& states) {
  Context context = {{call.inputs.begin(), call.inputs.end()}, {states.detach()}, {}};
  uint32_t given = 0;
  for (size_t i = 0; i < call.labels.size(); ++i) {
    if (const OptionalTensor& labels = call.labels[i]) {
      context.saved.push_back(*labels);
      given |= 1U << i;
    }
  }
  context.options = {call.metric, call.same_group, call.exclude_diagonal, int64_t{given},
                     call.inputs[kQueryInput].is_same(call.inputs[kCorpusInput])};
  return context;
}

SoftminCall call_in(const Context& context) {
  SoftminCall call = {{},
                      context.options[kMetric].toStringRef(),
                      {},
                      context.options[kSameGroup].toBool(),
                      context.options[kExcludeDiagonal].toBool()};
  std::copy_n(context.inputs.begin(), call.inputs.size(), call.inputs.begin());
  for (size_t i = 0, next = 1; i < call.labels.size(); ++i) {
    if (has_bit(context.options[kGivenLabels].toInt(), i)) call.labels[i] = context.saved[next++];
  }
  return call;
}

Tensors as_list(const SoftminGradients& gradients) {
  return std::apply([](const auto&... each) { return Tensors{each...}; }, gradients);
}

// A temperature may stay on the CPU, and then its gradient must go there.
Tensors on_own_devices(Tensors gradients, const Context& context) {
  at::Tensor& of_temperature = gradients[kTemperatureInput];
  if (of_temperature.defined()) {
    of_temperature = of_temperature.to(context.inputs[kTemperatureInput].device());
  }
  return gradients;
}

Tensors softmin_backward(const Context& context, const Tensors& gradients,
                         const std::vector<bool>& needed) {
  uint32_t wanted = 0;
  for (size_t i = 0; i < needed.size(); ++i) wanted |= needed[i] ? 1U << i : 0;
  Tensors results = as_list(call_in(context).backward(gradients[0], context.saved[0], wanted));
  for (size_t i = 0; i < needed.size(); ++i) {
    if (!needed[i]) results[i].reset();
  }
  // Autograd would round each part to the dtype of narrow rows, and then add them.
  if (context.options[kIsOneTensor].toBool() && needed[kQueryInput] && needed[kCorpusInput]) {
    results[kQueryInput] = results[kQueryInput] + std::exchange(results[kCorpusInput], {});
  }
  return on_own_devices(results, context);
}

Tensors softmin_forward(const Context& context, const Tensors& tangents) {
  const SoftminCall call = call_in(context);
  return {SoftminFormulas(call, context.saved[0]).slope(tangents)};
}

// The gradients are those of one function, so their Jacobian is its own transpose.
Tensors softmin_gradients_backward(const Context& context, const Tensors& gradients,
                                   const std::vector<bool>& needed) {
  const SoftminCall call = call_in(context);
  Tensors steps;
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const bool has_step = has_bit(context.options[kWanted].toInt(), i) && gradients[i].defined();
    steps.push_back(has_step ? gradients[i] : at::zeros_like(call.inputs[i]));
  }
  const SoftminFormulas formulas(call, context.saved[0]);
  Tensors results = formulas.curvature(context.inputs[kUpstreamInput], steps);
  results.push_back(needed[kUpstreamInput] ? formulas.slope(steps) : at::Tensor());
  return on_own_devices(results, context);
}

Tensors softmin_gradients_forward(const Context& context, const Tensors& tangents) {
  const SoftminCall call = call_in(context);
  const int64_t wanted = context.options[kWanted].toInt();
  Tensors results = as_list(call.backward(tangents[kUpstreamInput], context.saved[0], wanted));
  const Tensors changes =
      SoftminFormulas(call, context.saved[0]).curvature(context.inputs[kUpstreamInput], tangents);
  for (size_t i = 0; i < results.size(); ++i) {
    if (has_bit(wanted, i)) results[i] = results[i] + changes[i];
  }
  return results;
}

}  // namespace

TensorPair softmin_autograd(const SoftminCall& call) {
  const auto [results, states] = below_autograd([&] { return call.forward(); });
  if (is_differentiated(call.inputs)) {
    attach_derivative({"SoftminBackward", softmin_backward, softmin_forward},
                      context_of(call, states), {results});
  }
  return {results, states};
}

SoftminGradients softmin_backward_autograd(const SoftminCall& call, const at::Tensor& upstream,
                                           const at::Tensor& states, int64_t wanted) {
  SoftminGradients gradients =
      below_autograd([&] { return call.backward(upstream, states, wanted); });
  if (is_differentiated(call.inputs) || is_differentiated({upstream})) {
    Context context = context_of(call, states);
    context.inputs.push_back(upstream);
    context.options.emplace_back(wanted);
    attach_derivative(
        {"SoftminBackwardBackward", softmin_gradients_backward, softmin_gradients_forward},
        std::move(context), as_list(gradients));
  }
  return gradients;
}

}  // namespace torch_knn
