#pragma once

#include <limits>
#include <optional>

#include "kernels/common/random.h"
#include "support/checks.h"

namespace torch_knn {

// A public operator's optional seed, as the two arguments of a private one. A missing seed is drawn
// as a tensor, so that compiled code and CUDA graphs draw again on each run.
struct SeedArguments {
  c10::SymInt given;
  std::optional<at::Tensor> drawn;

  SeedArguments(const std::optional<c10::SymInt>& seed, const at::Tensor& like)
      : given(seed.value_or(0)) {
    if (!seed) {
      drawn =
          at::randint(std::numeric_limits<int64_t>::max(), {1}, like.options().dtype(at::kLong));
    }
  }
};

inline Seed seed_of(int64_t given, const std::optional<at::Tensor>& drawn, Named reference) {
  if (!drawn) return {given, nullptr};
  check_values({"drawn", *drawn}, at::kLong, 1, reference);
  return {given, drawn->const_data_ptr<int64_t>()};
}

}  // namespace torch_knn
