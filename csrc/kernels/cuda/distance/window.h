#pragma once

// A window is a part of all pairs, small enough for its weights or its bits to be stored: some
// queries against some corpus rows, in each of some items. docs/methods/distance.md has the method.

#include "kernels/cuda/distance/pairwise.h"

namespace torch_knn::cuda {

// A window's queries are padded to pairs of tiles, which is what the tile core takes.
inline constexpr int kWindowQueryRows = 2 * kTileRows;

// Tensor cores truncate as they add, so no sum of theirs runs over more rows than this.
inline constexpr int kMostSummedRows = 1024;

// Rows are packed once for several windows. Both kinds of span count from the same start in each
// item, and a slot is a row's place in the packed ones.
struct WindowSide {
  TypedRows<float> source;
  const int64_t* parts;  // Which part each item reads; null for its own.
  int64_t part_size;
  Span packed;  // Of an item's rows. It may reach past their end, as padding.
  Span taken;   // Of the packed ones.

  SplitRow* rows;      // [item][slot]
  char* tiles;         // [item][tile], as JoinedFp16; or null.
  char* transposed;    // [item][128 columns][32 slots], as SplitBf16; or null.
  uint32_t* near;      // [item][taken row]: a bit for each taken row of the other side; or null.
  float* sums;         // [item][split][taken row][padded column], of weight * other row; or null.
  float* weight_sums;  // [item][split][taken row]

  TORCH_KNN_PORTABLE int64_t first_row(int64_t item) const {
    return (parts ? parts[item] : item) * part_size;
  }

  // Of a taken row, within its item.
  TORCH_KNN_PORTABLE int64_t offset_of(int64_t row) const {
    return packed.begin + taken.begin + row;
  }

  // Here and in the buffers, items count from the window's first.
  TORCH_KNN_PORTABLE int64_t slot_of(int64_t item, int64_t row) const {
    return item * packed.size + taken.begin + row;
  }
};

struct Window {
  Span items;
  WindowSide query;
  WindowSide corpus;
  Metric metric;
  const float* centres;  // [corpus part][padded column]; null under the inner product.
  char* weights;         // [item][32 queries][32 corpus rows], in patches.
  // Windows count from 1, so that kernels can pass over one without near pairs.
  uint32_t number;
  uint32_t* last_with_near;

  TORCH_KNN_PORTABLE const WindowSide& own(Side side) const {
    return side == Side::Query ? query : corpus;
  }
  TORCH_KNN_PORTABLE const WindowSide& other(Side side) const {
    return side == Side::Query ? corpus : query;
  }

  TORCH_KNN_PORTABLE int width() const { return static_cast<int>(query.source.width); }
  TORCH_KNN_PORTABLE int column_tiles() const {
    return static_cast<int>(ceil_div(width(), kTileRows));
  }
  TORCH_KNN_PORTABLE int padded_width() const { return column_tiles() * kTileRows; }
  TORCH_KNN_PORTABLE int joined_steps() const {
    return 3 * static_cast<int>(ceil_div(width(), kStepColumns));
  }

  // Of a side's sum over the other side's rows.
  TORCH_KNN_PORTABLE int splits(Side side) const {
    return static_cast<int>(ceil_div(other(side).taken.size, kMostSummedRows));
  }

  TORCH_KNN_PORTABLE const float* centre(int64_t item) const {
    const int64_t number = items.begin + item;
    return centres ? centres + (corpus.parts ? corpus.parts[number] : number) * padded_width()
                   : nullptr;
  }
};

// Where to add. Each may be null.
struct WindowGradients {
  float* of_queries;
  float* of_corpus;
  float* of_biases;  // For each corpus row, the sum of its pairs' upstream gradients.

  TORCH_KNN_PORTABLE float* of(Side side) const {
    return side == Side::Query ? of_queries : of_corpus;
  }
};

// Fills a side's `rows`, and its `tiles` and `transposed` unless they are null.
void launch_pack_window(const Window& window, Side side, Device device);

// Fills `weights` and `near` from the gradient of the distances.
void launch_pairwise_weights(const Window& window, const PairGradients<float>& work, Device device);

// Fills `sums` and `weight_sums`, of the sides that have them.
void launch_weighted_sums(const Window& window, bool uses_wgmma, Device device);

// Adds what those sums stand for to the gradients.
void launch_far_gradients(const Window& window, WindowGradients gradients, Device device);

// Adds the near pairs to the gradients, and clears `near`.
void launch_pairwise_near(const Window& window, const PairGradients<float>& work, Device device);

}  // namespace torch_knn::cuda
