#pragma once

#include <algorithm>

#include "kernels/cuda/select/selector_space.h"
#include "support/cuda_context.h"
#include "tuning/workspace.h"

namespace torch_knn {

// A grid of selectors, with their buffers.
template <class T>
cuda::SelectorGrid<T> selector_grid(cuda::SelectorSpace<T> space, int64_t tasks, Scratch& scratch,
                                    cuda::Device device) {
  constexpr int64_t kScratchBytes = tuning::workspace_share(1, 3);
  constexpr int64_t kWarps = cuda::kSelectorWarps;
  int64_t blocks = std::min<int64_t>(ceil_div(tasks, kWarps), 1 << 24);
  if (space.fits_lanes() || space.fits_shared(kWarps)) return {space, blocks};
  blocks = std::clamp<int64_t>(kScratchBytes / space.bytes(kWarps), 1,
                               std::min<int64_t>(blocks, 16L * device.multiprocessors));
  space.scratch = scratch.take<Candidate<T>>(blocks * kWarps * space.capacity);
  return {space, blocks};
}

}  // namespace torch_knn
