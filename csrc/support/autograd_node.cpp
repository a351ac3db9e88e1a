#include "support/autograd_node.h"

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

at::Tensor stand_in_for(const at::Tensor& input) {
  return at::empty({}, input.options()).expand_symint(input.sym_sizes());
}

class DerivativeNode : public torch::autograd::Node {
 public:
  DerivativeNode(const Derivative& derivative, const Derivative::Context& context)
      : Node(torch::autograd::collect_next_edges(context.inputs)),
        derivative_(derivative),
        options_(context.options) {
    // Autograd cannot save what was made under inference mode, as a memory bank often is.
    const auto keep = [&](const at::Tensor& kept) {
      variables_.emplace_back(kept.is_inference() ? kept.clone() : kept, false);
    };
    for (const at::Tensor& input : context.inputs) {
      keep(derivative.reads_inputs ? input : stand_in_for(input));
    }
    std::ranges::for_each(context.saved, keep);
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

  // Compiled autograd passes dummies here, and traces the bound function later, with real shapes.
  Tensors apply_with_saved(const Tensors& gradients,
                           torch::autograd::SwapSavedVariables& swap) override {
    namespace compiled = torch::dynamo::autograd;
    swap.before(variables_);
    const Values tensors = unpack();
    const auto& compiler = compiled::getPyCompilerInterface();
    const std::string function =
        compiler->bind_function(swap.get_py_compiler(), name(), with_zeros(backward_function()),
                                std::vector<at::TypePtr>(tensors.size(), at::TensorType::get()),
                                /*is_custom_function=*/true);
    const auto metadata = compiled::get_input_metadata(next_edges());
    Tensors results = compiler->call_function(
        swap.get_py_compiler(), "apply_functional", function, gradients, tensors,
        compiled::IValuePacker<std::remove_const_t<decltype(metadata)>>::pack(metadata));
    swap.after(variables_);
    return results;
  }

 protected:
  Tensors apply(Tensors&& gradients) override {
    const std::scoped_lock lock(mutex_);
    return backward_function()(gradients, unpack());
  }

 private:
  using Values = std::vector<c10::IValue>;

  Values unpack() const {
    Values tensors;
    for (const SavedVariable& variable : variables_) tensors.emplace_back(variable.unpack());
    return tensors;
  }

  // A compiled graph adds gradients up without looking for undefined ones.
  static torch::autograd::functional_apply_t with_zeros(
      torch::autograd::functional_apply_t backward) {
    return [backward = std::move(backward)](const Tensors& gradients, const Values& tensors) {
      Tensors results = backward(gradients, tensors);
      for (size_t i = 0; i < results.size(); ++i) {
        if (!results[i].defined()) results[i] = at::zeros_like(tensors[i].toTensor());
      }
      return results;
    };
  }

  // Backward as a function of the gradients and the unpacked variables alone.
  torch::autograd::functional_apply_t backward_function() const {
    std::vector<bool> needed(num_outputs());
    for (size_t i = 0; i < needed.size(); ++i) needed[i] = task_should_compute_output(i);
    return [backward = derivative_.backward, options = options_, needed](const Tensors& gradients,
                                                                         const Values& tensors) {
      if (std::ranges::none_of(gradients,
                               [](const at::Tensor& given) { return given.defined(); })) {
        return Tensors(needed.size());
      }
      Derivative::Context context{{}, {}, options};
      for (size_t i = 0; i < tensors.size(); ++i) {
        (i < needed.size() ? context.inputs : context.saved).push_back(tensors[i].toTensor());
      }
      return backward(context, gradients, needed);
    };
  }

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
    tangents.push_back(tangent.defined() ? tangent : input.new_zeros({}).expand_as(input));
  }
  const Tensors results = derivative.forward(context, tangents);
  for (size_t i = 0; i < outputs.size(); ++i) {
    outputs[i]._set_fw_grad(results[i], kForwardLevel, /*is_inplace_op=*/false);
  }
}

}  // namespace torch_knn
