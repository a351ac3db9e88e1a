#pragma once

// The one order of neighbours: by returned distance, then by index.

#include <cstdint>

#include "kernels/common/portable.h"

namespace torch_knn {

// Smaller ranks come first. The map is its own inverse, and never yields -0.
template <class T>
TORCH_KNN_PORTABLE T rank_of(T distance, bool largest) {
  return largest ? T(0) - distance : distance;
}

template <class T>
struct alignas(2 * sizeof(T)) Candidate {
  static constexpr uint32_t kNoIndex = UINT32_MAX;

  T rank;
  uint32_t index;  // Within the batch item.

  // Comes after every real candidate.
  TORCH_KNN_PORTABLE static Candidate padding() { return {kInfinity<T>, kNoIndex}; }

  TORCH_KNN_PORTABLE bool is_padding() const { return index == kNoIndex; }

  // A NaN rank precedes nothing, so it is never selected.
  TORCH_KNN_PORTABLE bool operator<(const Candidate& other) const {
#ifdef __CUDA_ARCH__
    // The lanes of a warp would part at branches.
    return (rank < other.rank) | ((rank == other.rank) & (index < other.index));
#else
    return rank < other.rank || (rank == other.rank && index < other.index);
#endif
  }
};

}  // namespace torch_knn
