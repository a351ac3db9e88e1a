#pragma once

#include "kernels/common/index/graph/beam.h"
#include "kernels/cuda/core/launch.h"

namespace torch_knn::cuda {

// A warp takes one query at a time. It is a block of its own, so a long walk holds up no other.
struct BeamGrid {
  static constexpr int64_t kSharedBytes = 16 << 10;

  int64_t blocks;
  int64_t keys_per_warp;
  int visited_bits;
  uint64_t* scratch;  // For the keys, unless they are in shared memory.

  int64_t visited_cells() const { return 1U << static_cast<unsigned>(visited_bits); }

  int64_t shared_bytes() const { return 4 * visited_cells() + (scratch ? 0 : 8 * keys_per_warp); }
};

void launch_beam_search(const graph::BeamSearch& search, const BeamGrid& grid, Device device);

}  // namespace torch_knn::cuda
