#pragma once

// The CPU filter's inner loops. Scores only shortlist, so they may fuse and reorder arithmetic.

#include "kernels/common/metric.h"
#include "kernels/cpu/core/simd.h"

namespace torch_knn::cpu {

// All finite. With `reaches`, a pair's threshold is at most its query's base less its row's reach.
template <class T>
struct TileThresholds {
  const T* of_queries;
  const T* bases;
  const T* reaches;
};

// A score is a dot product plus a bias of the corpus row.
template <class T>
struct ScoreTile {
  static constexpr int64_t kMaxQueries = 32;
  static constexpr int64_t kMaxRows = 12;

  int64_t queries;
  int64_t rows;

  // Scores a [width][queries] panel against [rows][width] values. Returns a bit for each corpus row
  // that reaches some pair's threshold; if there is one, fills [rows][queries] `scores`.
  uint32_t (*score)(const T* panel, const TileThresholds<T>& thresholds, const T* values,
                    const T* biases, int64_t width, T* scores);
};

template <class T>
ScoreTile<T> score_tile_for(InstructionSet instructions);

// Writes row * inverse_norm - centre, and returns its squared norm. The product is rounded first,
// as in the distance function: the filter's bound relies on both seeing the same unit vector.
template <class T>
T centre_row(Row<T> row, const T* centre, int64_t width, InstructionSet instructions, T* centred);

}  // namespace torch_knn::cpu
