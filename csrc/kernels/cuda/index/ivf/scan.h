#pragma once

// The scan of lists on tensor cores. docs/methods/index.md has the method and its error bound.

#include "kernels/common/index/ivf/search.h"
#include "kernels/cuda/select/selector_space.h"

namespace torch_knn::cuda {

// A pair is a query and one of its probes. A thread block takes one tile of a list's pairs.
inline constexpr int kMaxTilePairs = 96;
inline constexpr int kPairsPerProduct = 16;
inline constexpr int kMostScanWarps = 8;

// A block multiplies for so many pairs: one product, or an even number of them. Code for every
// number would crowd the instruction cache.
TORCH_KNN_PORTABLE constexpr int64_t padded_pairs(int64_t pairs) {
  return pairs <= kPairsPerProduct ? kPairsPerProduct
                                   : round_up(pairs, int64_t{2} * kPairsPerProduct);
}

// A list is dealt out to parts in runs of rows. A warp takes one part at a time, whose rows fall
// into sets.
inline constexpr int kRunRows = 32;
inline constexpr int kSetsPerPart = 4;
// A set's rows are told apart modulo this, so a mark may stand for several.
inline constexpr uint32_t kMarks = 256;

// The row of its list that is the i-th of a set.
TORCH_KNN_PORTABLE inline int64_t row_of_set(int set, int parts, int64_t i) {
  return (i / 8 * parts + set / kSetsPerPart) * kRunRows + i / 2 % 4 * 8 +
         int64_t{set} % kSetsPerPart * 2 + i % 2;
}

// A score is at least the negated half of a squared difference, or at least a product. Sets with no
// such row score below kLeastScore, and those that could not be scored have kUnbounded.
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

// What a block knows of each of its pairs.
struct alignas(16) StagedPair {
  int32_t scores;  // Its place among the scored pairs.
  float centre_product;
  float square;  // Of the centred query.
  float step;    // What level 1 of its operand stands for.
  int64_t group;
  float rounding;  // The norm of what the operand lacks, in steps.
};

// The counters of grouping. The pairs of each list follow them.
enum PairCounter : uint8_t { kLongTiles, kShortTiles, kGroupedPairs, kScoredPairs, kPairCounters };

struct ListScan {
  int tile_pairs;
  int parts;
  int warps;  // Of a block.
  int blocks_per_tile;
  int64_t max_tiles;
  // Grouping.
  int32_t* totals;
  int32_t* list_firsts;
  int32_t* places;  // Of each pair, among those of its list.
  int32_t* grouped;
  PairTile* tiles;  // Long ones from the front, so that they start first; the rest from the back.
  int32_t* score_firsts;  // Of each query, if the queries share their room; or null.
  // By scored pair and set.
  float* best;
  RunnersUp* runners_up;
  int32_t* crowded_queries;  // Counts those that had to look into whole sets; may be null.

  TORCH_KNN_PORTABLE int sets() const { return parts * kSetsPerPart; }

  // The place of a query's first pair among the scored ones. Only a query with probes has one.
  TORCH_KNN_PORTABLE int32_t first_scored(int32_t query, int32_t n_probe) const {
    return score_firsts ? score_firsts[query] : query * n_probe;
  }

  TORCH_KNN_PORTABLE bool has_tile(int64_t number) const {
    return number < totals[kLongTiles] || number >= max_tiles - totals[kShortTiles];
  }
};

// Queries are kept in whole slices. A little more puts eight of them into different banks.
inline constexpr int kListSliceBytes = 64;
TORCH_KNN_PORTABLE constexpr int64_t staged_bytes(int64_t slices) {
  return slices * kListSliceBytes + 16;
}

// Of shared memory.
inline int64_t pair_bytes(const ivf::Store& store) {
  const bool is_byte = has_byte_levels(store.storage);
  return staged_bytes(ceil_div(store.width * (is_byte ? 1 : 2), kListSliceBytes)) +
         int64_t{sizeof(StagedPair)};
}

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
