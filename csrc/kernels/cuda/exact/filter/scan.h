#pragma once

// A scan multiplies a chunk's queries with packed corpus tiles on tensor cores.

#include "kernels/cuda/exact/filter/layout.h"

namespace torch_knn::cuda {

enum class Pass : uint8_t {
  Bound,    // Keep the maxima of lower scores over a sample.
  Collect,  // List every pair whose upper score reaches its query's threshold.
  Best,     // Keep the pair with the best lower score. It takes one split, and no groups.
  Extent,   // Keep each tile's best lower score, with its rows' reaches added. No groups.
};

struct ScanGrid {
  int sampling;  // One tile in this many is read.
  int splits;    // Thread blocks that share one block of queries.
  int band;      // Query blocks that run together, so that they stay in the L2 cache.
};

// The tiles that each split of each block reads, in ascending order.
struct TileLists {
  int capacity;
  int* sizes;  // [block][split]
  int* tiles;  // [block][split][capacity]
};

// What an Extent scan adds to a score is the row's reach, times the gap of the slot and the tile.
struct ExtentTable {
  int slots;
  int tiles;
  int64_t slot_stride;  // Both index `gaps` and `extents`.
  int64_t tile_stride;
  const float* gaps;
  const float* reaches;
  float* extents;
};

struct Scan {
  PackedCorpus corpus;
  Chunk chunk;
  ScanGrid grid;
  bool same_group;
  TileLists lists = {};  // Without them, splits share out the part's first tiles.
  ExtentTable table = {};
  const float* biases = nullptr;  // The launch chooses the corpus's upper or lower ones.
};

void launch_scan(Pass pass, Scan scan, bool uses_wgmma, Device device);

}  // namespace torch_knn::cuda
