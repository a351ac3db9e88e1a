#pragma once

#include "kernels/common/portable.h"

namespace torch_knn {

// Divides by multiplying with an inverse, which is exact for 32-bit numbers (Lemire, Kaser and
// Kurz, 2019). A GPU has no instruction for division.
class Divisor {
 public:
  Divisor(int64_t value)  // NOLINT(*-explicit-*)
      : value_(value), inverse_(value > 1 && value <= kLargest<uint32_t> ? ~0ULL / value + 1 : 0) {}

  TORCH_KNN_PORTABLE operator int64_t() const { return value_; }  // NOLINT(*-explicit-*)

  // `number` is not negative.
  TORCH_KNN_PORTABLE friend int64_t operator/(int64_t number, const Divisor& divisor) {
    if (divisor.inverse_ == 0 || number > kLargest<uint32_t>) {
      return divisor.value_ == 1 ? number : number / divisor.value_;
    }
    const uint64_t own = static_cast<uint32_t>(number);
    const uint64_t low = own * static_cast<uint32_t>(divisor.inverse_);
    return static_cast<int64_t>((own * (divisor.inverse_ >> 32U) + (low >> 32U)) >> 32U);
  }

 private:
  int64_t value_;
  uint64_t inverse_;
};

}  // namespace torch_knn
