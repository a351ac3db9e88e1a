#pragma once

// What the steps of the tensor-core filter hand to one another. docs/methods/exact.md has the
// method.

#include <cstdint>

#include "kernels/common/problem.h"
#include "kernels/cuda/tile/layout.h"

namespace torch_knn::cuda {

// The places of a thread block's queries are called slots.
inline constexpr int kBlockTiles = kFp16Stages.query_tiles;
inline constexpr int kBlockSlots = kBlockTiles * kTileRows;

// Four threads share a query's scores against a tile, 32 each: one hit mask.
inline constexpr int kHitMasksPerTile = 4;
// The bounding scan keeps this many maxima for each query and split.
inline constexpr int kMaximaPerSplit = 16;

// Past this width the accumulation error leaves little to filter by.
inline constexpr int64_t kMaxFilterWidth = 1 << 16;
// With a larger k, one block of queries would outgrow the scratch.
inline constexpr int64_t kMaxFilterK = 1 << 15;

// How one part of the corpus is packed.
struct QuantParams {
  float scale;  // A power of two.
  // Packed position p holds row p * stride % size, so any run of tiles is an even sample of the
  // rows, however they were sorted.
  uint32_t stride;
};

// A pair's score is its packed dot product plus the corpus row's bias; higher is better. With the
// lower bias a score errs on the low side, and with the upper bias on the high side.
struct PackedCorpus {
  QuantParams* quant_params;
  float* centres;  // [part][padded width]
  char* tiles;
  float* lower_bias;
  float* upper_bias;
  int64_t* groups;        // Null without groups.
  int steps;              // The padded width, in steps.
  const int64_t* order;   // The row at each position, in place of the stride; or null.
  const int64_t* subset;  // The rows that the only part consists of; null for all of them.

  TORCH_KNN_PORTABLE int64_t member(int64_t place) const { return subset ? subset[place] : place; }

  // `position` is below the part's size.
  TORCH_KNN_PORTABLE uint32_t row_at(QuantParams params, int64_t position, int64_t size) const {
    if (order) return static_cast<uint32_t>(order[position]);
    const uint64_t place = static_cast<uint64_t>(position) * params.stride % size;
    return static_cast<uint32_t>(member(static_cast<int64_t>(place)));
  }
};

enum class QueryState : uint8_t {
  Absent,      // The slot is padding, or its result is written.
  Excluded,    // Masked or non-finite: it has no neighbours.
  Unpackable,  // Left to the direct search.
  Packed,
};

struct Slot {
  int64_t item;
  int64_t offset;  // Within the item.
  // Difference metrics: the packed row's squared norm. Inner product: its product with the centre.
  double self_term;
  float scale;  // From true distances to packed units.
  QueryState state;
};

struct TileRange {
  int64_t first;
  int32_t count;
};

// The scores of one thread that reached the threshold.
struct alignas(8) HitMask {
  uint32_t place;  // tile * kHitMasksPerTile + thread
  uint32_t bits;

  TORCH_KNN_PORTABLE uint32_t position(uint32_t bit) const {
    return place / kHitMasksPerTile * kTileRows + bit / 2 * 8 + place % kHitMasksPerTile * 2 +
           bit % 2;
  }
};

// A run of query blocks, as many as the scratch holds. Arrays are by slot unless noted.
struct Chunk {
  int64_t first_block;
  int blocks;
  TileRange* corpus_tiles;  // By block.
  char* tiles;
  Slot* slots;
  int64_t* groups;
  int maxima_per_slot;
  float* maxima;
  float* thresholds;
  int list_capacity;
  int* list_sizes;  // Beyond the capacity, the list has overflowed.
  HitMask* hit_masks;
  float* hit_scores;   // The best of each hit mask.
  float* best_scores;  // A Best scan writes these two, and needs none from maxima_per_slot on.
  uint32_t* best_positions;
  const int64_t* order;  // Of all the queries, as the slots take them; null for their own.

  TORCH_KNN_PORTABLE int64_t slot_count() const { return int64_t{blocks} * kBlockSlots; }
};

}  // namespace torch_knn::cuda
