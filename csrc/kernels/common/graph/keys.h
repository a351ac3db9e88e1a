#pragma once

// Sorted lists of integer keys, to which any number of threads may add. A list ends as the least
// distinct keys that were offered, in whatever order they came.

#include <atomic>

#include "kernels/common/bits.h"

namespace torch_knn::graph {

// Orders by the value, and then by the tag.
TORCH_KNN_PORTABLE inline uint64_t key_of(float value, uint32_t tag) {
  return (uint64_t{ordered_bits(value)} << 32U) | tag;
}

TORCH_KNN_PORTABLE inline float value_in(uint64_t key) {
  return from_ordered_bits<float>(static_cast<uint32_t>(key >> 32U));
}

TORCH_KNN_PORTABLE inline uint32_t tag_in(uint64_t key) { return static_cast<uint32_t>(key); }

// An empty cell. Its tag reads as -1.
template <class Key>
inline constexpr Key kNoKey = kLargest<Key>;

// Returns what the cell held.
template <class Key>
TORCH_KNN_PORTABLE Key lower_atomically(Key* cell, Key key) {
#ifdef __CUDA_ARCH__
  using Native = std::conditional_t<sizeof(Key) == 4, unsigned, unsigned long long>;
  return atomicMin(reinterpret_cast<Native*>(cell), static_cast<Native>(key));
#else
  const std::atomic_ref<Key> shared(*cell);
  Key held = shared.load(std::memory_order_relaxed);
  while (key < held && !shared.compare_exchange_weak(held, key, std::memory_order_relaxed)) {
  }
  return held;
#endif
}

// Cells only fall, so a stale answer errs towards true.
template <class Key>
TORCH_KNN_PORTABLE bool may_lower(Key* cell, Key key) {
#ifdef __CUDA_ARCH__
  return key < *cell;
#else
  return key < std::atomic_ref<Key>(*cell).load(std::memory_order_relaxed);
#endif
}

// Each cell keeps the least key that comes by, and passes the other on.
template <class Key>
TORCH_KNN_PORTABLE void keep_least(Key* cells, int64_t count, Key key) {
  if (count == 0 || !may_lower(cells + count - 1, key)) return;
  for (int64_t i = 0; i < count && key != kNoKey<Key>; ++i) {
    const Key held = lower_atomically(cells + i, key);
    if (held == key) return;
    key = held > key ? held : key;
  }
}

}  // namespace torch_knn::graph
