#pragma once

// The private operators behind neighbor_distance, the one differentiable step of every search.

#include <torch_knn/torch_knn.h>

#include <array>
#include <tuple>

#include "support/checks.h"

namespace torch_knn {

using TensorPair = std::tuple<at::Tensor, at::Tensor>;

// Both inputs in their working dtype. One tensor given twice is converted once.
TensorPair to_working_dtype(Named query, Named corpus);

// _neighbor_distance. A search passes the distances that it has `measured`, which are then only
// given their derivative.
at::Tensor call_pair_distance(const at::Tensor& query, const at::Tensor& corpus,
                              const at::Tensor& indices, std::string_view metric, double p,
                              const OptionalTensor& measured);

// _neighbor_distance_backward. A gradient that is not wanted comes back empty.
TensorPair call_pair_gradients(const at::Tensor& upstream, const at::Tensor& query,
                               const at::Tensor& corpus, const at::Tensor& indices,
                               const at::Tensor& distances, std::string_view metric, double p,
                               std::array<bool, 2> wanted);

// Checks the arguments of a private operator, and returns the shape of the distances.
// Each of `per_pair` must have that shape.
c10::SymDimVector check_pairs(const at::Tensor& query, const at::Tensor& corpus,
                              const at::Tensor& indices, std::initializer_list<Named> per_pair);

}  // namespace torch_knn
