#pragma once

// The size of a thread block that selects together. Its buffer is the kernel's dynamic shared
// memory.

#include <algorithm>
#include <bit>
#include <cstdint>

#include "kernels/common/order.h"

namespace torch_knn::cuda {

// For each thread: the candidates that the buffer holds, and those that a merge sort takes.
inline constexpr int kHeldPerThread = 8;
inline constexpr int kSortedPerThread = 4;
inline constexpr int kBucketsPerThread = 4;

inline constexpr int kMinSelectorThreads = 64;
template <class T>
inline constexpr int kMaxSelectorThreads = (32 << 10) / (kHeldPerThread * sizeof(Candidate<T>));
template <class T>
inline constexpr int kMaxBlockK = kSortedPerThread * kMaxSelectorThreads<T>;

template <class T>
inline constexpr int kSelectorBytesPerThread =
    sizeof(Candidate<T>) * kHeldPerThread + sizeof(int) * kBucketsPerThread;
// float has the most threads, and so the most buckets.
inline constexpr int kMaxSelectorBlockBytes =
    kSelectorBytesPerThread<float> * kMaxSelectorThreads<float>;

template <class T>
struct SelectorBlock {
  int threads;

  // As many as k needs, and otherwise about as many as are wanted.
  SelectorBlock(int64_t k, int64_t wanted_threads)
      : threads(static_cast<int>(std::bit_ceil(static_cast<uint64_t>(
            std::clamp<int64_t>(std::max(ceil_div(k, kSortedPerThread), wanted_threads),
                                kMinSelectorThreads, kMaxSelectorThreads<T>))))) {}

  int64_t shared_bytes() const { return int64_t{kSelectorBytesPerThread<T>} * threads; }
};

}  // namespace torch_knn::cuda
