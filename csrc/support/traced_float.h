#pragma once

#include "support/dispatch.h"

namespace torch_knn {

// A number on its way to a private operator. torch.compile specialises on a float there, but not
// on a tensor, so one that changes between calls travels as a float64 scalar on the CPU.
struct TracedFloat {
  double given = 0;
  OptionalTensor traced;

  TracedFloat(double given, OptionalTensor traced) : given(given), traced(std::move(traced)) {}

  explicit TracedFloat(const at::Scalar& number) {
    if (number.isSymbolic()) {
      traced = call_operator<"_scalar_as_tensor">(number);
    } else {
      given = number.toDouble();
    }
  }

  double value(bool is_meta) const { return traced && !is_meta ? traced->item<double>() : given; }
};

}  // namespace torch_knn
