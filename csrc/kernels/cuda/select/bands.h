#pragma once

// A thread block sorts at most kMaxBlockK candidates at a time. For a larger k it splits them into
// bands of ranks, at pivots from a sample, and sorts one band after another.

#include <cmath>

#include "kernels/cuda/select/block_selector.h"

namespace torch_knn::cuda {

inline constexpr int kMaxBands = 128;
template <class T>
inline constexpr int kMaxBandedK = 48 * kMaxBlockK<T>;

template <class T>
struct Bands {
  static constexpr int kCapacity = kMaxBlockK<T>;
  static constexpr int kMeanSize = kCapacity / 2;

  int k = 0;
  int count = 0;
  int samples_per_band = 0;
  Candidate<T>* scratch = nullptr;  // [block][band][kCapacity]

  Bands() = default;

  // The spare bands make it rare that all of them hold fewer than k.
  explicit Bands(int64_t k) : k(static_cast<int>(k)) {
    const double needed = static_cast<double>(k) / kMeanSize;
    count = static_cast<int>(std::ceil(needed + std::sqrt(needed)));
    samples_per_band = std::min(32, kCapacity / count);
  }

  TORCH_KNN_PORTABLE int64_t scratch_per_block() const { return int64_t{count} * kCapacity; }
};

}  // namespace torch_knn::cuda
