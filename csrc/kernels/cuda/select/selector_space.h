#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/common/problem.h"
#include "kernels/cuda/core/launch.h"

namespace torch_knn::cuda {

inline constexpr int kMaxLaneK = 128;
inline constexpr int kSelectorSharedBytes = 32 << 10;

// The buffers of a kernel's selectors: in shared memory when they fit, otherwise in scratch.
template <class T>
struct SelectorSpace {
  uint32_t k;
  uint32_t capacity;
  Candidate<T>* scratch = nullptr;

  // Room for k results, as many newcomers between sorts, and one warp's offer.
  SelectorSpace(int64_t wanted, int64_t candidates)
      : k(static_cast<uint32_t>(std::min(wanted, candidates))),
        capacity(static_cast<uint32_t>(std::min(
            std::max<int64_t>(2 * int64_t{k} + kWarp, int64_t{4} * kWarp), candidates + kWarp))) {}

  explicit SelectorSpace(const Search<T>& search)
      : SelectorSpace(search.k, search.items.corpus.max_size) {}

  // Whether a LaneSelector serves, which needs no buffer.
  bool fits_lanes() const { return k <= kMaxLaneK; }

  int64_t bytes(int64_t selectors) const {
    return selectors * capacity * int64_t{sizeof(Candidate<T>)};
  }

  bool fits_shared(int64_t selectors_per_block) const {
    return bytes(selectors_per_block) <= kSelectorSharedBytes;
  }

  int64_t shared_bytes(int64_t selectors_per_block) const {
    return scratch ? 0 : bytes(selectors_per_block);
  }
};

// For a kernel whose warps each take one task at a time, with a selector.
inline constexpr int kSelectorWarps = 4;

template <class T>
struct SelectorGrid {
  SelectorSpace<T> space;
  int64_t blocks;

  int64_t shared_bytes() const {
    return space.fits_lanes() ? 0 : space.shared_bytes(kSelectorWarps);
  }
};

}  // namespace torch_knn::cuda
