#pragma once

// The search for one neighbour in one launch, where the filter's launches would take longer than
// its work. A thread block takes its queries through a split of the corpus. It packs both into
// shared memory, and measures its own shortlist. docs/methods/exact.md has the method.

#include "kernels/cuda/exact/filter/layout.h"
#include "kernels/cuda/select/select.h"

namespace torch_knn::cuda {

// A panel is a tile in shared memory. Four lanes write four cells of a row at once, and the spare
// rows put those in different banks.
inline constexpr int kPanelStride = kTileRows + 2;
inline constexpr int kPanelStepBytes = kPanelStride * kStepCells * kCellBytes;

inline constexpr int kMaxSplitPanels = 32;

// Of dynamic shared memory: the centre, a panel of queries and one of rows.
constexpr int64_t nearest_shared_bytes(int64_t steps) {
  return steps * (kStepColumns * int64_t{sizeof(float)} + int64_t{2} * kPanelStepBytes);
}

inline constexpr int kNearestStaticBytes = 24 << 10;

// For a dense batch under a product metric, without groups and with no rule on self. No split may
// have more than kMaxSplitPanels. Under the inner product, too, it needs the queries' inverse
// norms.
void launch_nearest_search(const Search<float>& search, const SelectPass<float>& pass,
                           Device device);

}  // namespace torch_knn::cuda
