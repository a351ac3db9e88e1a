#pragma once

// Further rounds of the filter, for the queries that had too many near-ties. Copies of a row are
// masked, and queries that lie together are searched around a centre of their own. It is one
// kernel, since most searches need none of it, and the host cannot know.

#include "kernels/common/exact/copies.h"
#include "kernels/cuda/exact/filter/scan.h"
#include "kernels/cuda/exact/filter/steps.h"

namespace torch_knn::cuda {

inline constexpr int kRefineWarps = 16;
// With a larger k, its warps' selectors would outgrow the scratch.
inline constexpr int64_t kMaxRefineK = 2048;
inline constexpr int kMaxQueryGroups = 1024;
// The selectors are in shared memory up to this size.
inline constexpr int kRefineSelectorBytes = 64 << 10;
// A few of a row's columns rule out most groups.
inline constexpr int kProbeColumns = 4 * kVecSize;

// Queries near a leader. All their neighbours lie in a ball around it.
struct QueryGroup {
  int64_t item;    // Negative if there is no such group.
  int64_t leader;  // A query row.
  float norm;      // The leader's, as in Reach.
  float radius;
  int queries;
  int rows;
  int part;  // In the next round's scope; negative if it has none.
};

struct Membership {
  static constexpr int kNoGroup = -1;
  static constexpr int kTooFar = -2;

  int group;
  int place;  // Within the group.
};

// What one thread block's steps read.
template <class T>
struct RoundState {
  FilterWork<T> work;
  Scan scan;
};

template <class T>
struct Refinement {
  // Of the round before, whose retry list this takes, and whose memory it uses again. The centres
  // and their parameters have room for every group.
  FilterWork<T> work;
  int64_t tile_capacity;
  SelectorSpace<T> selectors;
  SegmentPlan plan;
  Copies<T> copies;
  // The first list stays as it is, since a block that starts late reads it.
  RowList spare_lists[2] = {};
  CrewCounts* crew = {};
  RoundState<T>* states = {};  // By block.

  int max_groups = {};  // In whole warpfuls.
  QueryGroup* groups = {};
  T* probes = {};  // [group][kProbeColumns]
  Membership* members = {};
  // The next round's scope.
  int* part_count = {};
  int64_t* query_offsets = {};
  int64_t* row_offsets = {};
  int64_t* query_list = {};
  int64_t* row_list = {};  // As long as the tiles.
};

// Whatever it cannot serve goes to the fallback.
template <class T>
void launch_refine(const Refinement<T>& refinement, Device device);

}  // namespace torch_knn::cuda
