#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <string>

namespace torch_knn {

template <class Signature>
c10::TypedOperatorHandle<Signature> find_operator(const std::string& name) {
  return c10::Dispatcher::singleton()
      .findSchemaOrThrow(("torch_knn::" + name).c_str(), "")
      .typed<Signature>();
}

template <auto kFunction>
using KernelOf =
    c10::CompileTimeFunctionPointer<std::remove_pointer_t<decltype(kFunction)>, kFunction>;

// A public operator is composed of others, which gives it autograd, tracing and vmap.
template <auto kFunction>
void define_composite(torch::Library& library, const std::string& schema) {
  const std::string name = schema.substr(0, schema.find('('));
  library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  for (const c10::DispatchKey key : {c10::DispatchKey::CompositeImplicitAutograd,
                                     c10::DispatchKey::FuncTorchBatchedDecomposition}) {
    library.impl(name.c_str(), torch::dispatch(key, KernelOf<kFunction>()));
  }
}

inline void mark_not_differentiable(torch::Library& library, const char* name) {
  library.impl(name, c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
}

// For an operator whose one host serves both back ends. Without kAutograd, it has no derivative.
template <auto kMeta, auto kHost, auto kAutograd = nullptr>
void implement(torch::Library& library, const char* name) {
  library.impl(name, c10::DispatchKey::Meta, KernelOf<kMeta>());
  library.impl(name, c10::DispatchKey::CPU, KernelOf<kHost>());
  library.impl(name, c10::DispatchKey::CUDA, KernelOf<kHost>());
  if constexpr (std::is_null_pointer_v<decltype(kAutograd)>) {
    mark_not_differentiable(library, name);
  } else {
    library.impl(name, c10::DispatchKey::Autograd, KernelOf<kAutograd>());
  }
}

// For an operator whose results have shapes that depend on the data. It has no derivative, and
// torch.compile runs it outside the graph.
template <auto kHost>
void define_eager(torch::Library& library, const std::string& schema) {
  const std::string name = schema.substr(0, schema.find('('));
  library.def(schema.c_str());
  library.impl(name.c_str(), c10::DispatchKey::CPU, KernelOf<kHost>());
  library.impl(name.c_str(), c10::DispatchKey::CUDA, KernelOf<kHost>());
  mark_not_differentiable(library, name.c_str());
}

// Exported programs name private operators too, so their schemas are a stored format: they change
// only by gaining arguments with defaults.
inline void define_private(torch::Library& library, const char* schema) {
  library.def(schema, {at::Tag::pt2_compliant_tag});
}

// The same, for one whose launches depend on what the host knows of its tensors' values.
// torch.compile must not replay those in a CUDA graph of its own.
inline void define_private_uncaptured(torch::Library& library, const char* schema) {
  library.def(schema, {at::Tag::pt2_compliant_tag, at::Tag::cudagraph_unsafe});
}

}  // namespace torch_knn
