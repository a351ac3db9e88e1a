#pragma once

// The private operators behind softmin. Their rows have one batch shape: nothing is broadcast.

#include <array>

#include "ops/exact/request.h"

namespace torch_knn {

// What a softmin is differentiable in, in the order of its arguments and of its gradients.
enum SoftminInput : uint8_t { kQueryInput, kCorpusInput, kBiasInput, kTemperatureInput };

using SoftminGradients = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor>;

// The arguments that both operators start with.
struct SoftminCall {
  std::array<at::Tensor, 4> inputs;
  std::string metric;
  // The offsets, masks and groups, each of the queries and then of the corpus.
  std::array<OptionalTensor, 6> labels;
  bool same_group;
  bool exclude_diagonal;

  // As a search of the same pairs.
  SearchRequest request() const;

  // _softmin: the softmins [..., n], and their states [..., n, 3].
  TensorPair forward() const;

  // _softmin_backward. `wanted` has a bit for each input, and other gradients are empty.
  SoftminGradients backward(const at::Tensor& upstream, const at::Tensor& states,
                            int64_t wanted) const;
};

inline bool has_bit(int64_t bits, size_t place) {
  return (static_cast<uint64_t>(bits) >> place & 1U) != 0;
}

// Checks the metric's name.
Metric parse_softmin_metric(std::string_view name);

void check_temperature(const at::Tensor& temperature, const at::Tensor& query);

// The Autograd kernels.
TensorPair softmin_autograd(const SoftminCall& call);
SoftminGradients softmin_backward_autograd(const SoftminCall& call, const at::Tensor& upstream,
                                           const at::Tensor& states, int64_t wanted);

}  // namespace torch_knn
