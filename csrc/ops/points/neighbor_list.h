#pragma once

#include "support/checks.h"

namespace torch_knn {

using PairTensors = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor>;

// The atoms of a neighbour list, and the systems that they form.
struct Atoms {
  at::Tensor x;
  OptionalTensor ptr;
  OptionalTensor cell;
  OptionalTensor pbc;

  // Checks all but the values, and returns the working dtype.
  at::ScalarType check() const;
};

struct PairOptions {
  double cutoff;
  std::optional<int64_t> k;
  bool half;
  std::optional<int64_t> capacity;
};

// The results for so many pairs, unwritten.
PairTensors empty_pairs(const at::Tensor& x, const c10::SymInt& size);

// Of checked atoms in their working dtype. Waits for the device unless there is a capacity.
PairTensors find_pairs(const Atoms& atoms, const PairOptions& options);

// Makes the vectors differentiable in the positions and the cell.
void attach_pair_derivative(const Atoms& atoms, const PairTensors& pairs);

}  // namespace torch_knn
