#pragma once

#include "support/aten.h"

namespace torch_knn {

inline at::Tensor row_dot(const at::Tensor& a, const at::Tensor& b) {
  return (a * b).sum(-1, /*keepdim=*/true);
}

// Vectors as a direction and a length. A zero vector has neither, at any order of derivative.
struct Polar {
  at::Tensor inverse_length;
  at::Tensor unit;

  explicit Polar(const at::Tensor& vectors) {
    const at::Tensor square = row_dot(vectors, vectors);
    const at::Tensor nonzero = square.gt(0);
    inverse_length = at::where(nonzero, at::where(nonzero, square, 1).rsqrt(), 0);
    unit = vectors * inverse_length;
  }

  // How the direction changes when the vectors move by `step`.
  at::Tensor turn(const at::Tensor& step) const {
    return (step - unit * row_dot(unit, step)) * inverse_length;
  }

  // The change in the gradient of 1 - cos. It is linear in the other side's direction and turn.
  at::Tensor cosine_curvature(const at::Tensor& step, const at::Tensor& other_unit,
                              const at::Tensor& other_turn) const {
    const at::Tensor own_turn = turn(step);
    const at::Tensor cosine_change = row_dot(own_turn, other_unit) + row_dot(unit, other_turn);
    return inverse_length * (cosine_change * unit + row_dot(unit, other_unit) * own_turn -
                             other_turn + turn(other_unit) * row_dot(unit, step));
  }
};

}  // namespace torch_knn
