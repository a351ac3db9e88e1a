#pragma once

// Shares out a scan of a ragged scope, so that tasks are about equal however unequal the parts are.

#include "kernels/cuda/core/warp.cuh"
#include "kernels/cuda/exact/filter/scan.h"

namespace torch_knn::cuda {

// One thread block plans one of the scans.
__device__ inline __noinline__ void plan_segments(const SegmentPlan& plan, int scan,
                                                  const Scope& scope, const Chunk& chunk,
                                                  int steps) {
  using Count = unsigned long long;
  constexpr int64_t kMaxWaves = 16;
  constexpr int64_t kLeastWaveCost = 30 * kTaskStartCost;
  __shared__ Count total_tiles;
  // The segments in the low half, and their tasks in the high one, so that both ascend together.
  __shared__ Count taken;
  const int least = scan == 0 ? plan.least_bound_splits : 1;
  const int64_t first_place = chunk.first_block * kBlockSlots;

  const auto visit_from = [&](int64_t place, int64_t part, auto visit) {
    const Span queries = scope.queries.span(part);
    const int64_t slot = place - first_place;
    if (slot < 0 || slot >= chunk.slot_count() || place >= queries.begin + queries.size) return;
    const int64_t tiles = ceil_div(scope.rows.span(part).size, kTileRows);
    TileShare share = plan.shares[scan];
    share.sampling = min(share.sampling, sampling_for(tiles, steps, plan.pairs_needed));
    const int first_slot = slot % kBlockSlots;
    const Segment segment = {scope.rows.first_block(part, kTileRows),
                             share.count(tiles, least),
                             static_cast<int>(slot / kBlockSlots),
                             0,
                             0,
                             first_slot,
                             static_cast<int>(min(first_slot + queries.begin + queries.size - place,
                                                  int64_t{kBlockSlots}))};
    if (segment.tiles > 0) visit(segment);
  };
  // A segment starts where a block or a part does.
  const auto for_each_segment = [&](auto visit) {
    for (int block = threadIdx.x; block < chunk.blocks; block += blockDim.x) {
      const int64_t place = first_place + int64_t{block} * kBlockSlots;
      const int64_t part = scope.queries.part_of(place);
      if (part >= 0 && part < scope.queries.count) visit_from(place, part, visit);
    }
    for (int64_t part = threadIdx.x; part < scope.queries.count; part += blockDim.x) {
      const int64_t place = scope.queries.span(part).begin;
      if (place % kBlockSlots != 0) visit_from(place, part, visit);
    }
  };

  if (threadIdx.x == 0) total_tiles = taken = 0;
  __syncthreads();
  for_each_segment([&](Segment segment) { atomicAdd(&total_tiles, Count(segment.tiles)); });
  __syncthreads();
  const auto total = static_cast<int64_t>(total_tiles);
  const int64_t waves = total * turn_cost(steps) / (plan.multiprocessors * kLeastWaveCost);
  const int64_t tasks = plan.multiprocessors * max(min(waves, kMaxWaves), int64_t{1});
  for_each_segment([&](Segment segment) {
    segment.splits =
        min(max(static_cast<int>(tasks * segment.tiles / total), least), segment.tiles);
    const Count before = atomicAdd(&taken, Count(segment.splits) << 32 | 1);
    segment.first_task = static_cast<int>(before >> 32);
    plan.tables[scan].segments[static_cast<uint32_t>(before)] = segment;
  });
  __syncthreads();
  if (threadIdx.x < 2) plan.tables[scan].counts[threadIdx.x] = taken >> 32 * threadIdx.x;
  __syncthreads();
}

}  // namespace torch_knn::cuda
