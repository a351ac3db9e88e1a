#pragma once

// A portable kernel is a struct of raw pointers whose operator() does one item's work, on a CPU or
// a GPU thread. Items run in any order. Those of a reduction each return a `Total`; these are added
// in an order that only their number decides, and `finish` gets the result.

#include <atomic>
#include <cstdint>

#include "kernels/common/portable.h"

namespace torch_knn {

// Some kernels share an item among a team: a warp on the GPU, and on the CPU this.
struct OneThread {
  static constexpr int kSize = 1;

  static int rank() { return 0; }
  static int sum(int own) { return own; }
  static float least(float own) { return own; }
  static bool all(bool own) { return own; }
  static int sum_before(int /*own*/) { return 0; }
};

// Integer atomics commute, so their results do not depend on timing.

// Returns what the target held, which does.
TORCH_KNN_PORTABLE inline int64_t add_atomically(int64_t* target, int64_t value) {
#ifdef __CUDA_ARCH__
  return atomicAdd(reinterpret_cast<unsigned long long*>(target),
                   static_cast<unsigned long long>(value));
#else
  return std::atomic_ref(*target).fetch_add(value, std::memory_order_relaxed);
#endif
}

TORCH_KNN_PORTABLE inline int32_t load_atomically(int32_t* source) {
#ifdef __CUDA_ARCH__
  return *static_cast<volatile int32_t*>(source);
#else
  return std::atomic_ref(*source).load(std::memory_order_relaxed);
#endif
}

// Returns whether the target held `expected`, and so was replaced.
TORCH_KNN_PORTABLE inline bool replace_atomically(int32_t* target, int32_t expected,
                                                  int32_t value) {
#ifdef __CUDA_ARCH__
  return atomicCAS(target, expected, value) == expected;
#else
  return std::atomic_ref(*target).compare_exchange_strong(expected, value,
                                                          std::memory_order_relaxed);
#endif
}

TORCH_KNN_PORTABLE inline void raise_atomically(int32_t* target, int32_t value) {
  int32_t seen = load_atomically(target);
  while (seen < value && !replace_atomically(target, seen, value)) seen = load_atomically(target);
}

// The first place in [0, count) where `is_past` holds, given that it holds from there on; or count.
template <class Predicate>
TORCH_KNN_PORTABLE int64_t first_where(int64_t count, const Predicate& is_past) {
  int64_t low = 0;
  for (int64_t high = count; low < high;) {
    const int64_t middle = (low + high) / 2;
    if (is_past(middle)) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

}  // namespace torch_knn
