#pragma once

// The private operators behind neighbor_distance, the one differentiable step of every search.
// Without indices they take all pairs, for pairwise_distance, and may do so less accurately.

#include "ops/distance/operands.h"

namespace torch_knn {

// Which gradients _neighbor_distance_backward returns; the other results are empty. `Sum` is for
// one tensor in both roles, and puts its whole gradient first.
enum class Wanted : uint8_t { Query = 0, Corpus = 1, Both = 2, Sum = 3 };

// Checks the operator's argument.
Wanted parse_wanted(int64_t wanted, const at::Tensor& query, const at::Tensor& corpus);

inline bool fills_result(Wanted wanted, size_t result) {
  return wanted == Wanted::Both || (wanted == Wanted::Corpus) == (result == 1);
}

// _neighbor_distance.
at::Tensor call_pair_distance(const at::Tensor& query, const at::Tensor& corpus,
                              const OptionalTensor& indices, std::string_view metric, double p);

// The Autograd kernels of that and of _neighbor_distance_backward.
decltype(call_pair_distance) pair_distance_autograd;
TensorPair pair_gradients_autograd(const at::Tensor& upstream, const at::Tensor& query,
                                   const at::Tensor& corpus, const OptionalTensor& indices,
                                   const at::Tensor& distances, std::string_view metric, double p,
                                   int64_t wanted);

// Makes distances that were computed below autograd differentiable. A search that has measured its
// neighbours already calls this instead of measuring them again.
void attach_distance_derivative(const at::Tensor& query, const at::Tensor& corpus,
                                const OptionalTensor& indices, const at::Tensor& distances,
                                std::string_view metric, double p);

// Checks shapes and indices, and returns the shape of the distances.
// Each of `per_pair` must have that shape.
c10::SymDimVector check_pairs(const at::Tensor& query, const at::Tensor& corpus,
                              const OptionalTensor& indices, std::initializer_list<Named> per_pair);

}  // namespace torch_knn
