#pragma once

// How one round of the filter shares out its scans, and how much room it gives their results.

#include <array>

#include "kernels/cuda/exact/filter/scan.h"

namespace torch_knn::tuning {

struct ChunkPlan {
  int blocks;
  int maxima_per_slot;
  std::array<cuda::ScanGrid, cuda::SegmentPlan::kMaxScans> grids;  // Unless the scope is ragged.

  int64_t maxima() const { return int64_t{blocks} * cuda::kBlockSlots * maxima_per_slot; }
};

struct FilterPlan {
  cuda::Packing packing;
  int steps;
  int64_t pairs_needed;
  int multiprocessors;
  bool is_ragged;
  int64_t tiles;  // Of a part. For a ragged scope, of a large one.
  // A round in two phases raises its thresholds after this many tiles. It is 0 for one phase.
  int first_phase = 0;
  int most_first_hits = 0;    // A query that has more left by then is handed on.
  int most_first_listed = 0;  // So is one that has listed more, without measuring.

  int most_pilot_hits = 0;  // With more left, int8 saves a query no time.
  int sampling;             // With one phase, the bounding scan reads one tile in this many.
  int least_bound_splits;
  int least_collect_splits = 1;
  int list_capacity;
  int64_t band;

  struct Request {
    cuda::Packing packing;
    cuda::Scope scope;
    int64_t width;
    int64_t pairs_needed;
    bool uses_wgmma;
    bool has_two_phases;
    bool skips_tiles;
    int multiprocessors;
  };

  explicit FilterPlan(const Request& request);

  int64_t block_bytes() const { return int64_t{cuda::kBlockTiles} * steps * cuda::kStepBytes; }

  // The bounding scan, and then the collecting ones.
  int scan_count() const { return first_phase > 0 ? 3 : 2; }
  cuda::TileShare share(int scan) const;

  ChunkPlan chunk(int64_t blocks) const;

  FilterPlan in_one_phase() const;

  // Without its tables.
  cuda::SegmentPlan segment_plan() const;

  // For each slot, where the splits of a ragged scope share them.
  int shared_maxima() const;

  // As many query blocks as the scratch holds; whole waves of them, if that is not all.
  int64_t chunk_blocks(int64_t total) const;

 private:
  // Splits the corpus so that the last wave of thread blocks is nearly full.
  cuda::ScanGrid grid(int scan, int64_t blocks) const;
};

}  // namespace torch_knn::tuning
