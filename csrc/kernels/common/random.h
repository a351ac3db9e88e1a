#pragma once

// Random numbers as a function of a key and a counter, so that no result depends on which thread
// drew what.

#include <cstdint>

#include "kernels/common/portable.h"

namespace torch_knn {

// SplitMix64's finaliser (Steele, Lea and Flood, 2014).
TORCH_KNN_PORTABLE constexpr uint64_t mix_bits(uint64_t bits) {
  bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111ebULL;
  return bits ^ (bits >> 31U);
}

// The key of an independent stream. Neighbouring keys and counters give unrelated ones.
TORCH_KNN_PORTABLE constexpr uint64_t derive_key(uint64_t key, uint64_t counter) {
  constexpr uint64_t kGolden = 0x9e3779b97f4a7c15ULL;
  return mix_bits(mix_bits(key + kGolden) + counter * kGolden);
}

// A seed that the host knows, or one that was drawn on the device.
struct Seed {
  int64_t given;
  const int64_t* drawn;

  TORCH_KNN_PORTABLE uint64_t key() const { return drawn ? *drawn : given; }
};

// One item's stream: the high bits of Knuth's 64-bit linear congruential generator.
class RandomStream {
 public:
  TORCH_KNN_PORTABLE RandomStream(uint64_t key, uint64_t item) : state_(derive_key(key, item)) {}

  TORCH_KNN_PORTABLE uint32_t bits() {
    state_ = state_ * 6364136223846793005ULL + 1442695040888963407ULL;
    return static_cast<uint32_t>(state_ >> 32U);
  }

  // Within [0, 1).
  TORCH_KNN_PORTABLE double fraction() {
    const uint64_t high = bits();
    return static_cast<double>((high << 21U) | (bits() >> 11U)) * 0x1p-53;
  }

  // Within [-1, 1].
  TORCH_KNN_PORTABLE float centred() { return static_cast<float>(bits()) * 0x1p-31F - 1; }

  // One of [0, count) other than `own`; count is at least 2.
  TORCH_KNN_PORTABLE uint32_t other_than(uint32_t own, uint32_t count) {
    const auto drawn = static_cast<uint32_t>((uint64_t{bits()} * (count - 1)) >> 32U);
    return drawn + (drawn >= own ? 1 : 0);
  }

 private:
  uint64_t state_;
};

// With this stride, i * stride % size visits every position once, and any run of i spreads evenly.
TORCH_KNN_PORTABLE inline uint32_t golden_stride(uint32_t size) {
  if (size < 2) return 1;
  for (auto stride = static_cast<uint32_t>(size * 0.6180339887);; ++stride) {
    uint32_t divisor = size;
    for (uint32_t rest = stride; rest != 0;) {
      const uint32_t next = divisor % rest;
      divisor = rest;
      rest = next;
    }
    if (divisor == 1) return stride;
  }
}

}  // namespace torch_knn
