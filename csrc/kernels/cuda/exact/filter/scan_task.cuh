#pragma once

// How the wgmma and mma.sync scans are launched, and share out their work.

#include "kernels/cuda/core/features.cuh"
#include "kernels/cuda/core/warp.cuh"
#include "kernels/cuda/exact/filter/scan.h"

namespace torch_knn::cuda {

inline constexpr int kBiasBytes = kTileRows * sizeof(float);

template <auto kKernel, int kThreads, int kSharedBytes>
void launch_scan(const Scan& scan, Device device) {
  SharedMemoryKernel<kKernel, kSharedBytes>::launch(scan.chunk.blocks * scan.grid.splits, kThreads,
                                                    kSharedBytes, device, scan);
}

// A thread block's share of a scan.
struct ScanTask {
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

  // Within the part.
  __device__ int tile_at(int turn) const { return list ? __ldg(list + turn) : turn; }

  __device__ const char* query_tile(const Scan& scan, int which) const {
    return scan.chunk.tiles +
           (int64_t{block} * kBlockTiles + which) * scan.corpus.steps * kStepBytes;
  }

  __device__ const char* corpus_tile(const Scan& scan, int tile) const {
    return scan.corpus.tiles + (part_first_tile + tile) * scan.corpus.steps * kStepBytes;
  }

  template <Pass kPass>
  __device__ const float* biases(const Scan& scan, int tile) const {
    return (kPass == Pass::Collect ? scan.corpus.upper_bias : scan.corpus.lower_bias) +
           (part_first_tile + tile) * kTileRows;
  }
};

// Calls visitor(pass, groups) with the constants that select a kernel.
template <class Visitor>
void visit_scan(Pass pass, const Scan& scan, Visitor&& visitor) {
  const auto with_pass = [&](auto constant) {
    if (scan.corpus.groups) {
      visitor(constant, std::true_type{});
    } else {
      visitor(constant, std::false_type{});
    }
  };
  if (pass == Pass::Best) {
    visitor(std::integral_constant<Pass, Pass::Best>{}, std::false_type{});
  } else if (pass == Pass::Extent) {
    visitor(std::integral_constant<Pass, Pass::Extent>{}, std::false_type{});
  } else if (pass == Pass::Bound) {
    with_pass(std::integral_constant<Pass, Pass::Bound>{});
  } else {
    with_pass(std::integral_constant<Pass, Pass::Collect>{});
  }
}

}  // namespace torch_knn::cuda
