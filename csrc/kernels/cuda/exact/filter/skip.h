#pragma once

// Which corpus tiles a block of queries must scan, when both sides lie in clustered order.
// docs/methods/exact.md has the method.

#include "kernels/cuda/exact/filter/scan.h"
#include "kernels/cuda/exact/filter/steps.h"

namespace torch_knn::cuda {

// The bounding scan reads this many tiles near each tile of queries, beside its sample.
inline constexpr int kNearTiles = 32;

// Of the packed tiles of one side.
struct TileSummaries {
  int count;
  float* centres;        // [tile][padded width], each exact in fp16.
  char* packed_centres;  // In whole blocks of slots.
  // By row. A row x of the tile with centre c has, for any other centre o,
  // (o - c) x + radius |o - c| <= the computed o x + bias + reach |o - c|.
  float* biases;
  float* reaches;
};

void launch_summarise_corpus(const FilterWork<float>& work, const TileSummaries& summaries,
                             Device device);

// With radii of 0.
void launch_summarise_queries(const FilterWork<float>& work, const TileSummaries& summaries,
                              Device device);

// Once the thresholds are set.
void launch_add_radii(const Chunk& chunk, const TileSummaries& summaries, Device device);

struct TileChoice {
  int blocks;
  int corpus_tiles;
  int sampling;
  ScanGrid grid;
  TileLists lists;
};

// An even sample, and the `near` tiles: [query tile][kNearTiles]. `flags` is scratch, by block and
// corpus tile.
void launch_list_near_tiles(const TileChoice& choice, const int64_t* near, bool* flags,
                            Device device);

// Those that no plane parts from the block's queries. Extents are [query tile][corpus tile].
// Adds the number of the others to `skipped`, unless that is null.
void launch_list_reachable_tiles(const TileChoice& choice, const float* corpus_extents,
                                 const float* query_extents, int64_t* skipped, Device device);

}  // namespace torch_knn::cuda
