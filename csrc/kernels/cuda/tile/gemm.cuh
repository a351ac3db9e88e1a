#pragma once

// The tensor-core main loop. A thread block multiplies its queries with one corpus tile after
// another. Only the two back ends touch the staged memory, and all barriers and fences are theirs.
//
// A Format is one of formats.cuh.
//
// A Schedule(work, task) is one of the count(work) tasks of a Work, which is the kernel's argument.
// Thread blocks take them in turn. It has steps(work), the turns from `begin` to `end`,
// tile_at(turn), query_tile(work, which), corpus_tile(work, tile), and biases(work, tile) if the
// format stages them. On wgmma, a warpgroup sits out a task unless has_any(first_query, count).
// With kHasOneTurn, a block has only Schedule(work), which spares registers. On mma.sync, such a
// schedule may give query_patch(slice, patch) in place of query_tile.
//
// An Epilogue(work, schedule, first_query) serves one fragment. For each tile, add_biases(fragment,
// biases) may read the staged biases, and then take(fragment, work, schedule, tile) gets the sums.
// finish(work, schedule) comes last. On mma.sync, one that has share(spare) gets a stage of shared
// memory, and then finish(work, schedule, spare). With kHasOneTurn, all threads see in `take` what
// the constructors wrote, and in `finish` what `share` wrote.

#include "kernels/cuda/core/shared_memory.cuh"
#include "kernels/cuda/tile/mma.cuh"
#include "kernels/cuda/tile/wgmma.cuh"

namespace torch_knn::cuda {

template <class Format, class Schedule, class Epilogue>
struct TileGemm {
  using Work = typename Schedule::Work;

  static void launch_mma(const Work& work, int64_t blocks, Device device) {
    constexpr int kBytes = Format::kStages.shared_bytes;
    SharedMemoryKernel<mma::tile_gemm<Format, Schedule, Epilogue>, kBytes>::launch(
        blocks, mma::kThreads<Format>, kBytes, device, work);
  }

  static void launch_wgmma(const Work& work, int64_t blocks, Device device) {
    visit_either(wgmma_keeps_queries(Schedule::steps(work)), [&](auto keeps_queries) {
      SharedMemoryKernel<wgmma::tile_gemm<Format, Schedule, Epilogue, keeps_queries.value>,
                         kWgmmaSharedBytes>::launch(blocks, wgmma::kThreads, kWgmmaSharedBytes,
                                                    device, work);
    });
  }
};

}  // namespace torch_knn::cuda
