#include "support/autograd_node.h"

#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include <algorithm>
#include <mutex>

#include "support/torch_compat.h"

namespace torch_knn {
namespace {

using torch::autograd::SavedVariable;

constexpr uint64_t kForwardLevel = 0;

bool has_tangent(const at::Tensor& tensor) { return tensor._fw_grad(kForwardLevel).defined(); }

class DerivativeNode : public torch::autograd::Node {
 public:
  DerivativeNode(const Derivative& derivative, const Derivative::Context& context)
      : Node(torch::autograd::collect_next_edges(context.inputs)),
        derivative_(derivative),
        options_(context.options) {
    for (const at::Tensor& input : context.inputs) variables_.emplace_back(input, false);
    for (const at::Tensor& constant : context.saved) variables_.emplace_back(constant, false);
  }

  std::string name() const override { return derivative_.name; }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    for (SavedVariable& variable : variables_) variable.reset_data();
  }

  void compiled_args(torch::autograd::CompiledNodeArgs& arguments) const override {
    arguments.collect(name());
    arguments.collect(variables_, false);
    arguments.collect(options_);
  }

  Tensors apply_with_saved(const Tensors& gradients,
                           torch::autograd::SwapSavedVariables& swap) override {
    swap.before(variables_);
    Tensors results = apply(Tensors(gradients));
    swap.after(variables_);
    return results;
  }

 protected:
  Tensors apply(Tensors&& gradients) override {
    const std::scoped_lock lock(mutex_);
    if (std::ranges::none_of(gradients, [](const at::Tensor& given) { return given.defined(); })) {
      return Tensors(num_outputs());
    }
    Derivative::Context context{{}, {}, options_};
    std::vector<bool> needed;
    for (size_t i = 0; i < variables_.size(); ++i) {
      (i < num_outputs() ? context.inputs : context.saved).push_back(variables_[i].unpack());
      if (i < num_outputs()) needed.push_back(task_should_compute_output(i));
    }
    return derivative_.backward(context, gradients, needed);
  }

 private:
  Derivative derivative_;
  std::vector<SavedVariable> variables_;  // The inputs, then the constants.
  std::vector<c10::IValue> options_;
};

}  // namespace

bool is_differentiated(at::TensorList inputs) {
  return torch::autograd::compute_requires_grad(inputs) || std::ranges::any_of(inputs, has_tangent);
}

void attach_derivative(const Derivative& derivative, Derivative::Context context,
                       at::TensorList outputs) {
  if (torch::autograd::compute_requires_grad(context.inputs)) {
    torch::autograd::set_history(outputs.vec(), make_node<DerivativeNode>(derivative, context));
  }
  if (std::ranges::none_of(context.inputs, has_tangent)) return;
  Tensors tangents;
  for (at::Tensor& input : context.inputs) {
    const at::Tensor tangent = input._fw_grad(kForwardLevel);
    input = input._fw_primal(kForwardLevel);
    tangents.push_back(tangent.defined() ? tangent : at::zeros_like(input));
  }
  const Tensors results = derivative.forward(context, tangents);
  for (size_t i = 0; i < outputs.size(); ++i) {
    outputs[i]._set_fw_grad(results[i], kForwardLevel, /*is_inplace_op=*/false);
  }
}

}  // namespace torch_knn
