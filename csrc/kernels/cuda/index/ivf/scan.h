#pragma once

// The scan of lists on tensor cores. docs/methods/index.md has the method and its error bound.

#include "kernels/common/index/ivf/search.h"
#include "kernels/cuda/select/selector_space.h"

namespace torch_knn::cuda {

// A pair is a query and one of its probes. A thread block takes one tile of a list's pairs.
inline constexpr int kMaxTilePairs = 96;
inline constexpr int kPairsPerProduct = 16;
inline constexpr int kListScanSharedBytes = 96 << 10;
inline constexpr int kListScanStaticBytes = 3 << 10;

// A list is dealt out to parts in runs of rows. A warp takes a part, whose rows fall into sets.
inline constexpr int kPartsPerBlock = 4;
inline constexpr int kRunRows = 16;
inline constexpr int kSetsPerPart = 4;
// A set's rows are told apart modulo this, so a mark may stand for several.
inline constexpr uint32_t kMarks = 256;

// The row of its list that is the i-th of a set.
TORCH_KNN_PORTABLE inline int64_t row_of_set(int set, int parts, int64_t i) {
  return (i / 4 * parts + set / kSetsPerPart) * kRunRows + i / 2 % 2 * 8 +
         int64_t{set} % kSetsPerPart * 2 + i % 2;
}

// A score is at least the negated distance. Sets with no such row score below kLeastScore, and
// those that could not be scored have kUnbounded.
inline constexpr float kLeastScore = -0x1p125F;
inline constexpr float kUnbounded = 0x1p126F;

// The low bytes hold the marks of the best row and of the second, in that order.
struct alignas(8) RunnersUp {
  float second;
  float third;
};

struct PairTile {
  int32_t list;
  int32_t size;
  int64_t first;  // In the grouped pairs.
};

struct ListScan {
  int tile_pairs;
  int parts;
  int64_t max_tiles;
  // Grouping.
  int32_t* totals;  // Tiles, grouped pairs, and then the pairs of each list. Zero at first.
  int32_t* list_firsts;
  int32_t* places;  // Of each pair, among those of its list.
  int32_t* grouped;
  PairTile* tiles;
  // By pair and set.
  float* best;
  RunnersUp* runners_up;
  int32_t* crowded_queries;  // Counts those that had to look into whole sets; may be null.

  TORCH_KNN_PORTABLE int sets() const { return parts * kSetsPerPart; }
};

// Queries are kept as bf16, in whole slices.
inline constexpr int kListSliceColumns = 64;
constexpr int64_t pair_bytes(int64_t width) { return round_up(width, kListSliceColumns) * 2; }

void launch_group_pairs(const ivf::ListSearch& search, const ListScan& scan, Device device);

void launch_list_scan(const ivf::ListSearch& search, const ListScan& scan, Device device);

// The rest measure stored rows, and select among them.
using ListGrid = SelectorGrid<ivf::ById>;

// A task is a query. It measures the rows that the scan's scores cannot rule out.
void launch_list_rerank(const ivf::ListSearch& search, const ListScan& scan, const ListGrid& grid,
                        Device device);

// A task is one split of a query's probed rows, all of which it measures. With several splits, the
// results go to `partials`, as [query][k][split].
void launch_list_direct(const ivf::ListSearch& search, int splits, ivf::Match* partials,
                        const ListGrid& grid, Device device);

// A task is a query.
void launch_list_merge(const ivf::ListSearch& search, int splits, const ivf::Match* partials,
                       const ListGrid& grid, Device device);

}  // namespace torch_knn::cuda
