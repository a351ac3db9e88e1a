#pragma once

#include <algorithm>

#include "kernels/cuda/select/selector_space.h"
#include "support/cuda_context.h"
#include "tuning/workspace.h"

namespace torch_knn {

// The grid and the buffers of a kernel whose warps each take one task at a time, with a selector.
template <class T>
struct WarpSelectors {
  static constexpr int64_t kScratchBytes = tuning::workspace_share(1, 3);

  cuda::SelectorSpace<T> space;
  int64_t blocks;
  Scratch scratch;

  WarpSelectors(cuda::SelectorSpace<T> given, int64_t tasks, int warps, cuda::Device device)
      : space(given), blocks(std::min<int64_t>(ceil_div(tasks, warps), 1 << 24)) {
    if (space.fits_lanes() || space.fits_shared(warps)) return;
    blocks = std::clamp<int64_t>(kScratchBytes / space.bytes(warps), 1,
                                 std::min<int64_t>(blocks, 16L * device.multiprocessors));
    space.scratch = scratch.take<Candidate<T>>(blocks * warps * space.capacity);
  }
};

}  // namespace torch_knn
