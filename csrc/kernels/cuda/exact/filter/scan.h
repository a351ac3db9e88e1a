#pragma once

// A scan multiplies a chunk's queries with packed corpus tiles on tensor cores.

#include <cmath>

#include "kernels/cuda/exact/filter/layout.h"

namespace torch_knn::cuda {

enum class Pass : uint8_t {
  Bound,    // Keep the maxima of lower scores over a sample.
  Collect,  // List every pair whose upper score reaches its query's threshold.
  Best,     // Keep the pair with the best lower score. It takes one split, and no groups.
  Extent,   // Keep each tile's best lower score, with its rows' reaches added. No groups.
  Store,    // Keep every product, without its bias. For one part.
};

// What a task's start costs, in steps of one block of queries against one tile.
inline constexpr int kTaskStartCost = 40;

// With fewer steps than this, the epilogue decides a turn's time.
TORCH_KNN_PORTABLE constexpr int64_t turn_cost(int steps) { return steps < 4 ? 4 : steps; }

// The bounding scan reads one tile in this many. A sparser sample is quicker to scan, but lets
// about k * sampling hit masks through.
TORCH_KNN_PORTABLE inline int sampling_for(int64_t tiles, int steps, int64_t k) {
  constexpr float kMaxSampling = 32;
  constexpr float kHitMaskCost = 0.04F;
  // With denser hits, one mask holds several, and all of those are measured.
  constexpr int64_t kLeastRowsPerHit = 64;
  const float balance = std::sqrt(static_cast<float>(tiles * turn_cost(steps)) /
                                  (static_cast<float>(k) * kBlockSlots * kHitMaskCost));
  const int64_t hits = tiles * kTileRows / kLeastRowsPerHit;
  const int64_t most = (hits < kMaxFilterK ? hits : kMaxFilterK) / k;
  const float sampling = std::fmin(std::round(balance), static_cast<float>(most));
  return static_cast<int>(std::fmax(std::fmin(sampling, kMaxSampling), 1.0F));
}

// A list's room for hit masks. The margin is for chance and for near-ties.
TORCH_KNN_PORTABLE constexpr int64_t usual_hits(int64_t k, int sampling) {
  return 3 * k * sampling + 1024;
}

// The tiles of each part that a scan reads: those from `first` up to `last`, or the first share of
// them.
struct TileShare {
  int first = 0;
  int last = kLargest<int>;
  int sampling = 1;

  // A sample has at least `least` tiles.
  TORCH_KNN_PORTABLE int count(int64_t tiles, int least) const {
    const int64_t within = (tiles < last ? tiles : last) - first;
    const int64_t sample = ceil_div(within, sampling);
    return static_cast<int>(within <= 0      ? 0
                            : sample > least ? sample
                            : within < least ? within
                                             : least);
  }
};

// The tasks of a scope that is not ragged.
struct ScanGrid {
  int splits;  // Tasks that share one block of queries.
  int band;    // Query blocks that run together, so that they stay in the L2 cache.
};

// In a ragged scope, those of a block's slots that belong to one part.
struct Segment {
  int64_t first_tile;  // Of the part.
  int tiles;           // As many as are read.
  int block;
  int first_task;  // These ascend.
  int splits;
  int first_slot;
  int end_slot;
};

struct SegmentTable {
  Segment* segments;  // Room for the chunk's blocks and the scope's parts.
  int* counts;        // Of the segments and of their tasks.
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

struct ProductMatrix {
  float* values;  // [slot][packed row]
  int64_t columns;
};

struct Scan {
  Pass pass;
  PackedCorpus corpus;
  Chunk chunk;
  bool same_group = false;
  Pilot pilot = {};
  TileShare share = {};
  ScanGrid grid = {};
  SegmentTable segments = {};  // In place of the grid, unless it is null.
  TileLists lists = {};        // In place of the share, unless they are null.
  ExtentTable table = {};
  ProductMatrix products = {};
};

void launch_scan(const Scan& scan, bool uses_wgmma, Device device);

// How the device shares out the scans of a ragged scope's chunk.
struct SegmentPlan {
  static constexpr int kMaxScans = 3;

  int64_t pairs_needed;
  int least_bound_splits;
  int multiprocessors;
  int scans;  // The first is the bounding one. There are none if the scope is not ragged.
  TileShare shares[kMaxScans];
  SegmentTable tables[kMaxScans];
};

}  // namespace torch_knn::cuda
