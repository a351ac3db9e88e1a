#pragma once

// The schedule of a scan.

#include "kernels/cuda/core/warp.cuh"
#include "kernels/cuda/exact/filter/scan.h"

namespace torch_knn::cuda {

// A thread block's share of a scan.
struct ScanTask {
  using Work = Scan;

  static constexpr bool kHasOneTurn = false;

  int block;
  int split;
  int64_t part_first_tile;
  int begin;  // Turns, each of which takes a tile.
  int end;
  const int* list = nullptr;

  __device__ explicit ScanTask(const Scan& scan) {
    const ScanGrid grid = scan.grid;
    const int band_first = blockIdx.x / (grid.band * grid.splits) * grid.band;
    const int band_size = min(grid.band, scan.chunk.blocks - band_first);
    const int within = blockIdx.x - band_first * grid.splits;
    block = band_first + within % band_size;
    split = within / band_size;
    const TileRange tiles =
        scan.table.extents ? TileRange{0, scan.table.tiles} : scan.chunk.corpus_tiles[block];
    const int read =
        min(tiles.count, max((tiles.count + grid.sampling - 1) / grid.sampling, grid.splits));
    part_first_tile = tiles.first;
    begin = split * (read / grid.splits) + min(split, read % grid.splits);
    end = begin + read / grid.splits + (split < read % grid.splits);
    if (!scan.lists.tiles) return;
    list = scan.lists.tiles + (int64_t{block} * grid.splits + split) * scan.lists.capacity;
    begin = 0;
    end = scan.lists.sizes[block * grid.splits + split];
  }

  __host__ __device__ static int steps(const Scan& scan) { return scan.corpus.steps; }

  // Of the first of this thread's two queries in a fragment.
  __device__ int slot_of(int first_query) const {
    return block * kBlockSlots + first_query + lane_id() / 4;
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
    return scan.biases + (part_first_tile + tile) * kTileRows;
  }
};

}  // namespace torch_knn::cuda
