#pragma once

// The CPU filter's inner loop. It only shortlists, so it may fuse and reorder its arithmetic.

#include "kernels/cpu/simd.h"

namespace torch_knn::cpu {

// A score is a dot product plus a bias of the corpus row.
template <class T>
struct ScoreTile {
  static constexpr int64_t kMaxQueries = 32;
  static constexpr int64_t kMaxRows = 12;

  int64_t queries;
  int64_t rows;

  // Scores a [width][queries] panel against [rows][width] values. Returns a bit for each corpus row
  // that reaches some query's floor; if there is one, fills [rows][queries] `scores`.
  // Floors are finite.
  uint32_t (*score)(const T* panel, const T* floors, const T* values, const T* biases,
                    int64_t width, T* scores);
};

template <class T>
ScoreTile<T> score_tile_for(InstructionSet instructions);

}  // namespace torch_knn::cpu
