#pragma once

// The schedule of a scan.

#include "kernels/cuda/core/warp.cuh"
#include "kernels/cuda/exact/filter/scan.h"

namespace torch_knn::cuda {

// One block of queries against a split of the tiles.
struct ScanTask {
  using Work = Scan;

  static constexpr bool kHasOneTurn = false;

  int block;
  int split;
  int first_slot = 0;  // The block's slots that take part.
  int end_slot = kBlockSlots;
  int64_t part_first_tile;
  int begin;  // Turns, each of which takes a tile.
  int end;
  const int* list = nullptr;

  __device__ static int count(const Scan& scan) {
    if (scan.pilot.has_failed()) return 0;
    return scan.segments.counts ? scan.segments.counts[1] : scan.chunk.blocks * scan.grid.splits;
  }

  __device__ ScanTask(const Scan& scan, int task) {
    scan.segments.counts ? find_segment(scan, task) : find_in_grid(scan, task);
    if (scan.pass != Pass::Collect) return;
    if (!scan.chunk.is_live[block].in_phase[scan.share.first > 0]) end = begin;
  }

  __host__ __device__ static int steps(const Scan& scan) { return scan.corpus.steps; }

  // Of the first of this thread's two queries in a fragment.
  __device__ int slot_of(int first_query) const {
    return block * kBlockSlots + first_query + lane_id() / 4;
  }

  __device__ bool has(int slot) const {
    return slot % kBlockSlots >= first_slot && slot % kBlockSlots < end_slot;
  }

  // Of the block's slots from `first` on. The whole warp calls this.
  __device__ bool has_any(int first, int count) const {
    return __any_sync(kAllLanes, first < end_slot && first + count > first_slot);
  }

  // Within the part.
  __device__ int tile_at(int turn) const { return list ? __ldg(list + turn) : turn; }

  __device__ const char* query_tile(const Scan& scan, int which) const {
    return scan.chunk.tiles +
           (int64_t{block} * kBlockTiles + which) * scan.corpus.steps * kStepBytes;
  }

  __device__ const char* corpus_tile(const Scan& scan, int tile) const {
    return scan.corpus.tiles + (part_first_tile + tile) * scan.corpus.steps * kStepBytes;
  }

  __device__ const float* biases(const Scan& scan, int tile) const {
    return (scan.pass == Pass::Collect ? scan.corpus.upper_bias : scan.corpus.lower_bias) +
           (part_first_tile + tile) * kTileRows;
  }

 private:
  __device__ void take_split(const Scan& scan, int tiles, int splits) {
    begin = scan.share.first + split * (tiles / splits) + min(split, tiles % splits);
    end = begin + tiles / splits + (split < tiles % splits);
  }

  __device__ void find_segment(const Scan& scan, int task) {
    const Segment* all = scan.segments.segments;
    const Segment segment = all[first_where(
        scan.segments.counts[0] - 1, [&](int64_t i) { return all[i + 1].first_task > task; })];
    block = segment.block;
    split = task - segment.first_task;
    first_slot = segment.first_slot;
    end_slot = segment.end_slot;
    part_first_tile = segment.first_tile;
    take_split(scan, segment.tiles, segment.splits);
  }

  __device__ void find_in_grid(const Scan& scan, int task) {
    const ScanGrid grid = scan.grid;
    const int band_first = task / (grid.band * grid.splits) * grid.band;
    const int band_size = min(grid.band, scan.chunk.blocks - band_first);
    const int within = task - band_first * grid.splits;
    block = band_first + within % band_size;
    split = within / band_size;
    const TileRange tiles =
        scan.table.extents ? TileRange{0, scan.table.tiles} : scan.chunk.corpus_tiles[block];
    part_first_tile = tiles.first;
    end_slot = tiles.slots;
    take_split(scan, scan.share.count(tiles.count, grid.splits), grid.splits);
    if (!scan.lists.tiles) return;
    list = scan.lists.tiles + (int64_t{block} * grid.splits + split) * scan.lists.capacity;
    begin = 0;
    end = scan.lists.sizes[block * grid.splits + split];
  }
};

}  // namespace torch_knn::cuda
