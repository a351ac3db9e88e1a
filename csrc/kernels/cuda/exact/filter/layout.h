#pragma once

// What the steps of the tensor-core filter hand to one another. docs/methods/exact.md has the
// method.

#include <cstdint>

#include "kernels/common/problem.h"
#include "kernels/common/row_list.h"
#include "kernels/cuda/tile/layout.h"

namespace torch_knn::cuda {

// The places of a thread block's queries are called slots.
inline constexpr int kBlockTiles = kScanStages.query_tiles;
inline constexpr int kBlockSlots = kBlockTiles * kTileRows;

// Four threads share a query's scores against a tile, 32 each: one hit mask.
inline constexpr int kHitMasksPerTile = 4;
// The bounding scan keeps this many maxima for each query and split.
inline constexpr int kMaximaPerSplit = 16;

// Past this width the accumulation error leaves little to filter by.
inline constexpr int64_t kMaxFilterWidth = 1 << 16;
// Within these, integer scores keep clear of the values that stand for infinity.
inline constexpr int64_t kMaxInt8Width = 1 << 13;
inline constexpr int64_t kMaxFilterBits = 1 << 15;
// With a larger k, one block of queries would outgrow the scratch.
inline constexpr int64_t kMaxFilterK = 1 << 15;

enum class Packing : uint8_t { Fp16, Int8, Hamming, Jaccard };

// The width of rows of bits is in 32-bit words.
TORCH_KNN_PORTABLE constexpr int steps_for(Packing packing, int64_t width) {
  const int64_t value_bytes = packing == Packing::Fp16 ? 2 : packing == Packing::Int8 ? 1 : 4;
  return static_cast<int>(ceil_div(width * value_bytes, int64_t{kStepCells} * kCellBytes));
}

// Which queries a round of the filter serves, and against which rows. Both are cut into parts, and
// each part of the rows is packed on its own.
struct Scope {
  Partition queries;
  Partition rows;
  const int64_t* row_parts = nullptr;   // For each part of the queries; null for its own number.
  const int64_t* query_list = nullptr;  // The output row at each place; null for the place.
  const int64_t* row_list = nullptr;    // The corpus row at each place; null for the place.
  bool keeps_order = false;             // Otherwise rows are packed in a scattered order.
  // Or null. With it, both lists of the one part are sorted by group, and a block of queries reads
  // only the tiles of its own groups.
  const int64_t* sorted_groups = nullptr;
  bool skips_tiles = false;  // Then each threshold must also bound a packed length.

  static Scope of(const Items& items) { return {items.output, items.corpus, items.corpus_parts}; }

  // Then only the device knows the sizes, and a block of queries may span several parts.
  TORCH_KNN_PORTABLE bool is_ragged() const { return queries.ptr || rows.ptr; }

  TORCH_KNN_PORTABLE bool has_no_queries() const {
    return queries.ptr && queries.ptr[queries.count] == 0;
  }

  TORCH_KNN_PORTABLE int64_t block_count() const {
    return is_ragged() ? ceil_div(queries.total_size(), kBlockSlots)
                       : queries.block_count(kBlockSlots);
  }

  TORCH_KNN_PORTABLE int64_t row_at(int64_t place) const {
    return row_list ? row_list[place] : place;
  }
};

// How one part of the rows is packed.
struct QuantParams {
  float scale;  // For fp16, a power of two.
  // Packed position p holds row p * stride % size, so any run of tiles is an even sample of the
  // rows, however they were sorted.
  uint32_t stride;
  // For integers, in packed units: a usual row's rounding error and norm.
  float error;
  float norm;
  // If not 0, most rows' packed values are exact multiples of this, and scores break their ties.
  int lattice;
  // For fp16: no finite bias of the part is larger in size. Packing raises it. Infinite if unknown.
  float most_bias = kInfinity<float>;
};

// A pair's score is its packed dot product plus the corpus row's bias; higher is better. With the
// lower bias a score errs on the low side, and with the upper bias on the high side.
struct PackedCorpus {
  Packing packing;
  int steps;  // The padded width.
  QuantParams* quant_params;
  void* centres;  // [part][padded width], of the working type.
  char* tiles;
  float* lower_bias;  // Integer packings keep the bits of an int in both.
  float* upper_bias;
  uint32_t* indices;  // Of each packed row, within its item.
  int64_t* groups;    // Null without groups.

  TORCH_KNN_PORTABLE int padded_width() const {
    return steps * kStepColumns * (packing == Packing::Int8 ? 2 : 1);
  }
};

enum class QueryState : uint8_t {
  Absent,      // The slot is padding, or its query is done with or handed on.
  Excluded,    // Masked or non-finite: it has no neighbours.
  Unpackable,  // Left to a later round.
  Packed,
};

struct Slot {
  int64_t item;
  int64_t offset;  // Within the item.
  int64_t part;    // Of the rows.
  // Difference metrics: the packed row's squared norm. Inner product: its product with the centre.
  double self_term;
  double scale;  // From true distances to packed units.
  // For int8, the query's share of the error: all of it, and what clipping leaves.
  float drift;
  float rounding_drift;
  QueryState state;
  bool is_on_lattice;
};

struct TileRange {
  int64_t first;
  int32_t count;
  int32_t slots = kBlockSlots;  // The block has queries in so many.
};

// The scores of one thread that reached the threshold.
struct alignas(8) HitMask {
  uint32_t place;  // tile * kHitMasksPerTile + thread
  uint32_t bits;

  TORCH_KNN_PORTABLE int64_t position(uint32_t bit) const {
    return int64_t{place / kHitMasksPerTile} * kTileRows +
           (bit / 2 * 8 + place % kHitMasksPerTile * 2 + bit % 2);
  }
};

// Many warps write it at once, and their writes to one cache line take turns.
struct alignas(128) BlockFlag {
  bool in_phase[2];
};

// A run of query blocks, as many as the scratch holds. Arrays are by slot unless noted.
struct Chunk {
  int64_t first_block;
  int blocks;
  TileRange* corpus_tiles;  // By block, unless the scope is ragged.
  BlockFlag* is_live;       // By block: whether any of its queries has a threshold.
  char* tiles;
  Slot* slots;
  int64_t* groups;
  int sampling;         // With one phase, the bounding scan reads one tile in this many, or more.
  bool has_two_phases;  // Then only measuring shows which queries have too many hits.
  int maxima_per_slot;
  float* maxima;
  float* thresholds;
  int list_capacity;
  int* list_sizes;  // Beyond the capacity, the list has overflowed.
  HitMask* hit_masks;
  float* hit_scores;   // The best of each hit mask.
  float* best_scores;  // A Best scan writes these two, and needs none from `sampling` on.
  uint32_t* best_positions;

  TORCH_KNN_PORTABLE int64_t slot_count() const { return int64_t{blocks} * kBlockSlots; }
};

// What a round has learnt of a query that it could not serve, in true units.
struct Reach {
  float radius;  // No neighbour is farther. It is infinite if unknown.
  float norm;    // The query's distance from the centre.
};

// Queries for the next round.
struct RetryList {
  RowList rows;    // Of the output. Null if the direct search comes next.
  Reach* reaches;  // By output row. Null if they are not wanted.
};

// An int8 round gives up once too many of its first queries have failed on the first tiles.
struct Pilot {
  int* failures;
  int most;

  TORCH_KNN_PORTABLE bool has_failed() const { return failures && *failures > most; }
};

}  // namespace torch_knn::cuda
