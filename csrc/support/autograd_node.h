#pragma once

// Reverse and forward mode for our operators. torch::autograd::Function will not do: it fails under
// torch.func and in forward mode.

#include <ATen/core/ivalue.h>

#include <vector>

#include "support/aten.h"

namespace torch_knn {

struct Derivative {
  struct Context {
    Tensors inputs;  // The differentiable ones.
    Tensors saved;   // Constants: they carry no history.
    std::vector<c10::IValue> options;
  };

  const char* name;
  // Gradients of the needed inputs from those of the outputs, of which at least one is defined.
  Tensors (*backward)(const Context&, const Tensors& gradients, const std::vector<bool>& needed);
  // Tangents of the outputs from those of the inputs, all of which are defined.
  Tensors (*forward)(const Context&, const Tensors& tangents);
  // If not, backward gets stand-ins of the inputs' shapes, and the inputs may be freed or changed.
  bool reads_inputs = true;
};

template <class Call>
auto below_autograd(const Call& call) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return call();
}

// Whether autograd, in either mode, follows any of these.
bool is_differentiated(at::TensorList inputs);

// Connects outputs, computed below autograd, to the context's inputs.
void attach_derivative(const Derivative& derivative, Derivative::Context context,
                       at::TensorList outputs);

}  // namespace torch_knn
