#pragma once

// Integer atomics commute, so their results do not depend on timing.

#include <atomic>

#include "kernels/common/portable.h"

namespace torch_knn {

// Returns what the target held, which does.
TORCH_KNN_PORTABLE inline int64_t add_atomically(int64_t* target, int64_t value) {
#ifdef __CUDA_ARCH__
  return atomicAdd(reinterpret_cast<unsigned long long*>(target),
                   static_cast<unsigned long long>(value));
#else
  return std::atomic_ref(*target).fetch_add(value, std::memory_order_relaxed);
#endif
}

TORCH_KNN_PORTABLE inline int32_t add_atomically(int32_t* target, int32_t value) {
#ifdef __CUDA_ARCH__
  return atomicAdd(target, value);
#else
  return std::atomic_ref(*target).fetch_add(value, std::memory_order_relaxed);
#endif
}

template <class Integer>
TORCH_KNN_PORTABLE Integer load_atomically(Integer* source) {
#ifdef __CUDA_ARCH__
  return *static_cast<volatile Integer*>(source);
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

TORCH_KNN_PORTABLE inline void raise_atomically(int64_t* target, int64_t value) {
#ifdef __CUDA_ARCH__
  atomicMax(reinterpret_cast<long long*>(target), static_cast<long long>(value));
#else
  int64_t seen = load_atomically(target);
  while (seen < value && !std::atomic_ref(*target).compare_exchange_weak(seen, value)) {
  }
#endif
}

}  // namespace torch_knn
