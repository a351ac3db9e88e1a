#pragma once

// Shares out a scan of a ragged scope, so that tasks are about equal however unequal the parts are.

#include "kernels/cuda/core/warp.cuh"
#include "kernels/cuda/exact/filter/scan.h"

namespace torch_knn::cuda {

// Over the block's threads before this one, and over all of them.
struct BlockSums {
  int64_t before = 0;
  int64_t total = 0;

  __device__ explicit BlockSums(int64_t own) {
    __shared__ int64_t of_warps[kWarp];
    int64_t through = own;
    for (int offset = 1; offset < kWarp; offset *= 2) {
      const int64_t earlier = __shfl_up_sync(kAllLanes, through, offset);
      if (lane_id() >= offset) through += earlier;
    }
    if (lane_id() == kWarp - 1) of_warps[threadIdx.x / kWarp] = through;
    __syncthreads();
    const int64_t of_warp = lane_id() < blockDim.x / kWarp ? of_warps[lane_id()] : 0;
    before = through - own + sum_lanes<kWarp>(lane_id() < threadIdx.x / kWarp ? of_warp : 0);
    total = sum_lanes<kWarp>(of_warp);
    __syncthreads();
  }
};

// One thread block plans one of the scans.
__device__ inline __noinline__ void plan_segments(const SegmentPlan& plan, int scan,
                                                  const Scope& scope, const Chunk& chunk,
                                                  int steps) {
  constexpr int64_t kMaxWaves = 16;
  constexpr int64_t kLeastWaveCost = 30 * kTaskStartCost;
  __shared__ int taken;
  Segment* const segments = plan.tables[scan].segments;
  int64_t own_tiles = 0;
  const int least = scan == 0 ? plan.least_bound_splits : 1;
  const int64_t first_place = chunk.first_block * kBlockSlots;

  const auto add_segment = [&](int64_t place, int64_t part) {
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
    if (segment.tiles > 0) segments[atomicAdd(&taken, 1)] = segment;
    own_tiles += segment.tiles;
  };

  if (threadIdx.x == 0) taken = 0;
  __syncthreads();
  // A segment starts where a block or a part does.
  for (int block = threadIdx.x; block < chunk.blocks; block += blockDim.x) {
    const int64_t place = first_place + int64_t{block} * kBlockSlots;
    const int64_t part = scope.queries.part_of(place);
    if (part >= 0 && part < scope.queries.count) add_segment(place, part);
  }
  for (int64_t part = threadIdx.x; part < scope.queries.count; part += blockDim.x) {
    const int64_t place = scope.queries.span(part).begin;
    if (place % kBlockSlots != 0) add_segment(place, part);
  }

  const int64_t total = BlockSums(own_tiles).total;
  const int64_t waves = total * turn_cost(steps) / (plan.multiprocessors * kLeastWaveCost);
  const int64_t tasks = plan.multiprocessors * max(min(waves, kMaxWaves), int64_t{1});
  const int count = taken;
  const int begin = threadIdx.x * ceil_div(count, blockDim.x);
  const int end = min(begin + static_cast<int>(ceil_div(count, blockDim.x)), count);
  int own_tasks = 0;
  for (int i = begin; i < end; ++i) {
    const int tiles = segments[i].tiles;
    own_tasks += segments[i].splits =
        min(max(static_cast<int>(tasks * tiles / total), least), tiles);
  }
  const BlockSums numbers(own_tasks);
  for (int i = begin, task = numbers.before; i < end; task += segments[i++].splits)
    segments[i].first_task = task;
  if (threadIdx.x < 2)
    plan.tables[scan].counts[threadIdx.x] = threadIdx.x == 0 ? count : numbers.total;
}

}  // namespace torch_knn::cuda
