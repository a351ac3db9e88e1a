#pragma once

// How packed rows lie in memory, and how much of them a thread block stages at a time.

#include "kernels/cuda/core/launch.h"

namespace torch_knn::cuda {

// A tile holds 16-bit values as [column / 8][row][8], the order that both wgmma and ldmatrix read
// without bank conflicts. Any run of its columns is one contiguous copy.
inline constexpr int kTileRows = 128;
inline constexpr int kCellColumns = 8;
inline constexpr int kCellBytes = 16;
inline constexpr int kStepColumns = 16;  // One matrix instruction's share of the width.
inline constexpr int kStepBytes = kTileRows * kStepColumns * 2;
inline constexpr int kBiasBytes = kTileRows * sizeof(float);

// The ring of the mma.sync back end. A stage holds a slice of a corpus tile, the same slice of each
// tile of queries, and the corpus tile's biases.
struct MmaStages {
  int count;
  int slice_steps;
  int query_tiles;
  int bias_bytes;
  int slice_bytes = slice_steps * kStepBytes;
  int bias_offset = (1 + query_tiles) * slice_bytes;
  int stage_bytes = bias_offset + bias_bytes;
  int shared_bytes = count * stage_bytes;
};

// Both fit the 99 KiB of shared memory of the smallest GPUs that have mma.sync.
inline constexpr MmaStages kFp16Stages = {4, 2, 2, kBiasBytes};
inline constexpr MmaStages kSplitFp16Stages = {3, 4, 1, 0};

inline constexpr int kWgmmaSharedBytes = 227 << 10;

// Whether the wgmma back end loads its queries once, rather than with every corpus tile.
constexpr bool wgmma_keeps_queries(int steps) { return steps <= 16; }

}  // namespace torch_knn::cuda
