#pragma once

#include <algorithm>

#include "kernels/cuda/select.h"
#include "support/cuda_context.h"

namespace torch_knn {

// The grid and the buffers of a kernel whose warps each take one task at a time, with a selector.
template <class T>
struct WarpSelectors {
  static constexpr int64_t kScratchBytes = 256 << 20;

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

// Each of `rows` has `length` candidates, each of which takes about `cost` values to read. Where
// rows are too few to fill the GPU they are split, and further passes select among the results.
template <class Source, class T>
void select_on_cuda(const Source& source, int64_t rows, int64_t length,
                    int64_t cost,  // NOLINT(misc-no-recursion)
                    const Output<T>& output) {
  constexpr int64_t kWarpsToFill = 32;
  constexpr int64_t kLeastValuesPerSplit = 2048;
  const cuda::Device device = current_device();
  const cuda::SelectorSpace<T> space(output.k, length);
  const int64_t least_split =
      std::max({kLeastValuesPerSplit / std::max<int64_t>(cost, 4), int64_t{cuda::kWarp},
                (cost > 16 ? 2 : 8) * int64_t{space.k}});
  const int64_t splits = std::max<int64_t>(
      1, std::min(kWarpsToFill * device.multiprocessors / rows, length / least_split));
  WarpSelectors<T> selectors(space, rows * splits, cuda::kSelectWarps, device);
  Candidate<T>* partials =
      splits > 1 ? selectors.scratch.template take<Candidate<T>>(rows * splits * space.k) : nullptr;
  cuda::launch_select(
      source,
      cuda::SelectPass<T>{rows, splits, selectors.space, selectors.blocks, partials, output},
      device);
  check_launches();
  if (splits > 1) {
    select_on_cuda(cuda::CandidateRows<T>{partials, splits * space.k}, rows, splits * space.k, 1,
                   output);
  }
}

}  // namespace torch_knn
