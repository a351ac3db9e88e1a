#pragma once

// How kernels write and read the weights and the near pairs of a window.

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

__device__ __forceinline__ void prefetch_near(const Window& window, Side side, int64_t item,
                                              int64_t row) {
  const int words = window.other(side).taken.size / 32;
  for (int word = lane_id() * 4; word < min(words, 512); word += kWarp * 4) {
    ptx::prefetch_l1(near_bits(window, side, item, row) + word);
  }
}

// `bits` has one for each of the eight corpus rows.
__device__ inline void mark_near(const Window& window, int64_t item, int query, int first_row,
                                 uint32_t bits) {
  if (bits == 0) return;
  if (window.query.near) {
    // No other thread has this byte.
    reinterpret_cast<uint8_t*>(near_bits(window, Side::Query, item, query))[first_row / 8] = bits;
  }
  for (; window.corpus.near && bits != 0; bits &= bits - 1) {
    atomicOr(near_bits(window, Side::Corpus, item, first_row + __ffs(bits) - 1) + query / 32,
             1U << query % 32);
  }
}

// Rows of one cluster have the same near rows. In one large block they keep pace, and so find those
// in the L1 cache.
inline constexpr int kWindowThreads = 768;

// Clears a taken row's bits. Unless it is padding, calls visit(other) with one near row to a lane,
// as an offset within the item or -1. The order depends on the bits alone.
template <class Visit>
__device__ __forceinline__ void for_each_near(const Window& window, Side side, int64_t item,
                                              int64_t row, Visit visit) {
  __shared__ int queues[kWindowThreads / kWarp][2 * kWarp];
  int* queue = queues[threadIdx.x / kWarp];
  const WindowSide& other = window.other(side);
  const bool exists = window.own(side).offset_of(row) < window.own(side).part_size;
  auto* cells = reinterpret_cast<ulonglong2*>(near_bits(window, side, item, row));
  const int cell_count = other.taken.size / 128;
  int size = 0;
  int first = -kWarp;
  ulonglong2 bits = {};
  while (true) {
    while (size < kWarp) {
      const bool has_one = (bits.x | bits.y) != 0;
      if (!__any_sync(kAllLanes, has_one)) {
        first += kWarp;
        if (first >= cell_count) break;
        if (first + lane_id() < cell_count) bits = cells[first + lane_id()];
        if ((bits.x | bits.y) != 0) cells[first + lane_id()] = {};
        if (!exists) bits = {};
        continue;
      }
      const int bit = bits.x != 0 ? __ffsll(bits.x) - 1 : 63 + __ffsll(bits.y);
      if (bits.x == 0) bits.y &= bits.y - 1;
      bits.x &= bits.x - 1;
      push_lanes(queue, size, has_one, (first + lane_id()) * 128 + bit);
    }
    if (size == 0) return;
    __syncwarp();
    const int count = min(size, kWarp);
    size -= count;
    const int64_t offset = lane_id() < count ? other.offset_of(queue[size + lane_id()]) : -1;
    __syncwarp();
    visit(offset < other.part_size ? offset : -1);
  }
}

}  // namespace torch_knn::cuda
