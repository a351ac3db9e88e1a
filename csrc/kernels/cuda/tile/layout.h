#pragma once

// How packed rows lie in memory, and how much of them a thread block stages at a time.

#include "kernels/common/portable.h"
#include "kernels/cuda/core/launch.h"

namespace torch_knn::cuda {

// A tile holds 16-byte cells as [cell][row], the order that both wgmma and ldmatrix read without
// bank conflicts. Any run of its columns is one contiguous copy.
inline constexpr int kTileRows = 128;
inline constexpr int kCellBytes = 16;
inline constexpr int kStepCells = 2;  // One matrix instruction's share of the width.
inline constexpr int kStepBytes = kTileRows * kStepCells * kCellBytes;
inline constexpr int kBiasBytes = kTileRows * sizeof(float);

// In 16-bit values.
inline constexpr int kCellColumns = 8;
inline constexpr int kStepColumns = kStepCells * kCellColumns;

// A matrix that is multiplied from either side lies in square patches of split values: the high
// halves and then the low ones, each as [8 rows][cell][row].
inline constexpr int kPatchRows = 32;
inline constexpr int kPatchBytes = kPatchRows * kPatchRows * 4;

// The ring of the mma.sync back end. A stage holds a slice of a corpus tile and that tile's biases.
// It also holds the same slice of each tile of queries, unless those are kept whole after the ring.
struct MmaStages {
  int count;
  int slice_steps;
  int query_tiles;
  int bias_bytes;
  int kept_steps = 0;
  int slice_bytes = slice_steps * kStepBytes;
  int bias_offset = (kept_steps > 0 ? 1 : 1 + query_tiles) * slice_bytes;
  int stage_bytes = bias_offset + bias_bytes;
  int query_bytes = kept_steps > 0 ? kept_steps * kStepBytes : slice_bytes;  // Of one tile.
  int shared_bytes = count * stage_bytes + kept_steps * query_tiles * kStepBytes;
};

inline constexpr int kMaxMmaSliceSteps = 4;
inline constexpr int kMaxKeptSteps = 8;

TORCH_KNN_PORTABLE constexpr MmaStages scan_stages(int steps) {
  return {4, steps <= kMaxMmaSliceSteps ? kMaxMmaSliceSteps : 2, 2, kBiasBytes,
          steps <= kMaxKeptSteps ? steps : 0};
}

// Both fit the 99 KiB of shared memory of the smallest GPUs that have mma.sync.
inline constexpr MmaStages kScanStages = scan_stages(16);
inline constexpr MmaStages kSplitFp16Stages = {3, 4, 1, 0};
static_assert(scan_stages(kMaxMmaSliceSteps).shared_bytes <= kScanStages.shared_bytes &&
              scan_stages(kMaxKeptSteps).shared_bytes <= kScanStages.shared_bytes);

inline constexpr int kWgmmaSharedBytes = 227 << 10;

// Whether the wgmma back end loads its queries once, rather than with every corpus tile.
TORCH_KNN_PORTABLE constexpr bool wgmma_keeps_queries(int steps) { return steps <= 16; }

}  // namespace torch_knn::cuda
