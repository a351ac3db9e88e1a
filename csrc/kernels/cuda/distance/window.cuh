#pragma once

// How kernels write the weights and the near pairs of a window.

#include "kernels/cuda/distance/window.h"
#include "kernels/cuda/tile/split_formats.cuh"

namespace torch_knn::cuda {

// Of a taken query, with the eight taken corpus rows from `first_row` on.
__device__ __forceinline__ uint4* weight_cell(const Window& window, int64_t item, int query,
                                              int first_row) {
  const int64_t patch_row = (item * window.query.taken.size + query) / kPatchRows;
  const int64_t patch =
      patch_row * (window.corpus.taken.size / kPatchRows) + first_row / kPatchRows;
  return reinterpret_cast<uint4*>(window.weights + patch * kPatchBytes) +
         (query % kPatchRows / 8 * 4 + first_row % kPatchRows / 8) * 8 + query % 8;
}

__device__ __forceinline__ void store_weights(uint4* cell, const float (&weights)[kCellColumns]) {
  const Bf16Halves halves(weights);
  cell[0] = halves.high;
  cell[kPatchBytes / 2 / kCellBytes] = halves.low;
}

__device__ __forceinline__ uint32_t* near_bits(const Window& window, Side side, int64_t item,
                                               int64_t row) {
  const WindowSide& own = window.own(side);
  return own.near + (item * own.taken.size + row) * (window.other(side).taken.size / 32);
}

// `bits` has one for each of the eight corpus rows.
__device__ inline void mark_near(const Window& window, int64_t item, int query, int first_row,
                                 uint32_t bits) {
  if (bits == 0) return;
  if (*window.last_with_near != window.number) *window.last_with_near = window.number;
  if (window.query.near) {
    // No other thread has this byte.
    reinterpret_cast<uint8_t*>(near_bits(window, Side::Query, item, query))[first_row / 8] = bits;
  }
  for (; window.corpus.near && bits != 0; bits &= bits - 1) {
    atomicOr(near_bits(window, Side::Corpus, item, first_row + __ffs(bits) - 1) + query / 32,
             1U << query % 32);
  }
}

// Calls launch(first side, sides, most rows of a side) so that each wanted side runs once.
template <class Launch>
void for_each_launch(const Window& window, WindowGradients gradients, Launch launch) {
  const auto rows_of = [&](Side side) { return window.items.size * window.own(side).taken.size; };
  // One tensor in both roles has one gradient, to which the sides must add in turn.
  if (window.query.weight_sums && window.corpus.weight_sums &&
      gradients.of_queries != gradients.of_corpus) {
    return launch(Side::Query, 2, std::max(rows_of(Side::Query), rows_of(Side::Corpus)));
  }
  for (const Side side : {Side::Query, Side::Corpus}) {
    if (window.own(side).weight_sums) launch(side, 1, rows_of(side));
  }
}

}  // namespace torch_knn::cuda
