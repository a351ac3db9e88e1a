#pragma once

#include <algorithm>
#include <string>

#include "support/aten.h"

namespace torch_knn {

template <size_t kSize>
struct OperatorName {
  char text[kSize] = {};

  constexpr OperatorName(const char (&name)[kSize]) { std::copy_n(name, kSize, text); }
};

// How kernels take an argument of each type.
template <class Value>
struct Parameter : std::type_identity<Value> {};
template <>
struct Parameter<Tensors> : std::type_identity<at::TensorList> {};
template <>
struct Parameter<std::string> : std::type_identity<std::string_view> {};
template <class Value>
  requires std::same_as<Value, at::Tensor> || std::same_as<Value, OptionalTensor> ||
           std::same_as<Value, at::Scalar>
struct Parameter<Value> : std::type_identity<const Value&> {};

// Calls one of our operators. The arguments must have its own types, as the first call checks.
template <OperatorName kName, class Result = at::Tensor, class... Arguments>
Result call_operator(const Arguments&... arguments) {
  static const auto handle = c10::Dispatcher::singleton()
                                 .findSchemaOrThrow(c10::str("torch_knn::", kName.text).c_str(), "")
                                 .template typed<Result(typename Parameter<Arguments>::type...)>();
  return handle.call(arguments...);
}

// The same, for an operator that returns distances and indices.
template <OperatorName kName, class... Arguments>
Neighbors call_search(const Arguments&... arguments) {
  return std::make_from_tuple<Neighbors>(call_operator<kName, TensorPair>(arguments...));
}

template <auto kFunction>
using KernelOf =
    c10::CompileTimeFunctionPointer<std::remove_pointer_t<decltype(kFunction)>, kFunction>;

// Exported programs name private operators too, so every schema is a stored format: it changes only
// by gaining arguments with defaults. Returns the operator's name.
inline std::string define_schema(torch::Library& library, const std::string& schema,
                                 const std::vector<at::Tag>& tags = {at::Tag::pt2_compliant_tag}) {
  library.def(schema.c_str(), tags);
  return schema.substr(0, schema.find('('));
}

// A public operator is composed of others, which gives it autograd, tracing and vmap.
template <auto kFunction>
void define_composite(torch::Library& library, const std::string& schema) {
  const std::string name = define_schema(library, schema);
  for (const c10::DispatchKey key : {c10::DispatchKey::CompositeImplicitAutograd,
                                     c10::DispatchKey::FuncTorchBatchedDecomposition}) {
    library.impl(name.c_str(), torch::dispatch(key, KernelOf<kFunction>()));
  }
}

// Without kAutograd, the operator has no derivative.
template <auto kHost, auto kAutograd = nullptr>
void implement(torch::Library& library, const std::string& name) {
  library.impl(name.c_str(), c10::DispatchKey::CPU, KernelOf<kHost>());
  library.impl(name.c_str(), c10::DispatchKey::CUDA, KernelOf<kHost>());
  if constexpr (std::is_null_pointer_v<decltype(kAutograd)>) {
    library.impl(name.c_str(), c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
  } else {
    library.impl(name.c_str(), c10::DispatchKey::Autograd, KernelOf<kAutograd>());
  }
}

// A host's first parameter is `is_meta`. If that is true, the sizes may be symbolic, and it only
// checks its arguments and returns empty results. Otherwise it runs below autograd, with the device
// of its first tensor current.
template <auto kHost, class = decltype(kHost)>
struct HostKernels;

template <auto kHost, class Result, class... Rest>
struct HostKernels<kHost, Result (*)(bool, const at::Tensor&, Rest...)> {
  static Result meta(const at::Tensor& first, Rest... rest) {
    return kHost(true, first, std::forward<Rest>(rest)...);
  }

  static Result real(const at::Tensor& first, Rest... rest) {
    const c10::OptionalDeviceGuard device(at::device_of(first));
    const at::AutoDispatchBelowADInplaceOrView below;
    return kHost(false, first, std::forward<Rest>(rest)...);
  }
};

// Gives the host's signature to an Autograd kernel that takes its last arguments as a pack.
template <auto kHost>
using KernelLike = decltype(&HostKernels<kHost>::real);

// One host serves both back ends. If its launches depend on what it knows of its tensors' values,
// torch.compile must not capture them in a CUDA graph of its own.
template <auto kHost, auto kAutograd = nullptr>
void define_operator(torch::Library& library, const std::string& schema, bool is_captured = true) {
  std::vector tags = {at::Tag::pt2_compliant_tag};
  if (!is_captured) tags.push_back(at::Tag::cudagraph_unsafe);
  const std::string name = define_schema(library, schema, tags);
  library.impl(name.c_str(), c10::DispatchKey::Meta, KernelOf<&HostKernels<kHost>::meta>());
  implement<&HostKernels<kHost>::real, kAutograd>(library, name);
}

// For an operator whose results have sizes that depend on the data, so that its host waits for the
// device. Only Python can name such a size for a compiler: see torch_knn/_dynamic_sizes.py.
template <auto kHost, auto kAutograd = nullptr>
void define_dynamic(torch::Library& library, const std::string& schema) {
  const std::string name = define_schema(
      library, schema,
      {at::Tag::pt2_compliant_tag, at::Tag::dynamic_output_shape, at::Tag::cudagraph_unsafe});
  implement<&HostKernels<kHost>::real, kAutograd>(library, name);
}

// For one that trains or edits. It has no derivative, and torch.compile runs it outside the graph.
template <auto kHost>
void define_eager(torch::Library& library, const std::string& schema) {
  implement<kHost>(library, define_schema(library, schema, {}));
}

}  // namespace torch_knn
