#include <cuda_fp16.h>

#include "kernels/common/atomics.h"
#include "kernels/cuda/core/warp.cuh"
#include "kernels/cuda/exact/filter/fp16_bounds.cuh"
#include "kernels/cuda/exact/filter/skip.h"
#include "kernels/cuda/tile/pack.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kListThreads = 1024;

enum class RowKind : uint8_t { Packed, Absent, AlwaysMeasured };

// A thread block takes a tile, and then a thread a row. Rows that are not packed hold zeros.
__device__ void summarise_tile(const FilterWork<float>& work, char* tiles, RowKind kind,
                               const TileSummaries& summaries) {
  const int steps = work.corpus.steps;
  const int width = steps * kStepColumns;
  const int packed_rows = max(__syncthreads_count(kind == RowKind::Packed), 1);
  const uint4* cells = first_cell(tiles, int64_t{blockIdx.x} * kTileRows, steps);
  float* centre = summaries.centres + int64_t{blockIdx.x} * width;
  for (int column = threadIdx.x; column < width; column += kTileRows) {
    const auto* values = reinterpret_cast<const __half*>(cells + column / kCellColumns * kTileRows);
    float sum = 0;
#pragma unroll 16
    for (int row = 0; row < kTileRows; ++row) {
      sum += __half2float(values[row * kCellColumns + column % kCellColumns]);
    }
    const __half mean = __float2half_rz(sum / packed_rows);
    centre[column] = __half2float(mean);
    uint4* cell =
        first_cell(summaries.packed_centres, blockIdx.x, steps) + column / kCellColumns * kTileRows;
    reinterpret_cast<__half*>(cell)[column % kCellColumns] = mean;
  }
  __syncthreads();

  float product = 0;
  float square = 0;
  float centre_square = 0;
  for (int first = 0; first < width; first += kCellColumns) {
    const uint4 cell = cells[first / kCellColumns * kTileRows + threadIdx.x];
#pragma unroll
    for (int i = 0; i < kCellColumns; ++i) {
      const float value = __half2float(reinterpret_cast<const __half*>(&cell)[i]);
      product = fmaf(value, centre[first + i], product);
      square = fmaf(value, value, square);
      centre_square = fmaf(centre[first + i], centre[first + i], centre_square);
    }
  }
  // The other centre's norm is at most this one's plus their gap.
  const float error = Fp16Bounds(work.search, steps).product_error(square);
  float bias = 2 * error * sqrtf(centre_square) - product;
  if (kind != RowKind::Packed) {
    bias = kind == RowKind::Absent ? -kInfinity<float> : kInfinity<float>;
  }
  summaries.biases[thread_in_grid()] = bias;
  summaries.reaches[thread_in_grid()] = error;
}

__global__ void __launch_bounds__(kTileRows)
    summarise_corpus(const FilterWork<float> work, const TileSummaries summaries) {
  const float bias = work.corpus.upper_bias[thread_in_grid()];
  const RowKind kind = isfinite(bias) ? RowKind::Packed
                       : bias < 0     ? RowKind::Absent
                                      : RowKind::AlwaysMeasured;
  summarise_tile(work, work.corpus.tiles, kind, summaries);
}

__global__ void __launch_bounds__(kTileRows)
    summarise_queries(const FilterWork<float> work, const TileSummaries summaries) {
  const bool is_packed = work.chunk.slots[thread_in_grid()].state == QueryState::Packed;
  summarise_tile(work, work.chunk.tiles, is_packed ? RowKind::Packed : RowKind::Absent, summaries);
}

__global__ void __launch_bounds__(kTileRows) add_radii(const Chunk chunk, float* reaches) {
  const int64_t index = thread_in_grid();
  const Slot slot = chunk.slots[index];
  if (slot.state == QueryState::Packed) {
    reaches[index] += Fp16Bounds::radius_from_threshold(slot, chunk.thresholds[index]);
  }
}

// A warp takes a split of the block, and lists those of tile_at(split, i) that are wanted. Returns
// how many it listed.
template <class TileAt, class IsWanted>
__device__ int list_tiles(const TileChoice& choice, TileAt tile_at, IsWanted is_wanted) {
  int total = 0;
  for (int split = threadIdx.x / kWarp; split < choice.grid.splits; split += kListThreads / kWarp) {
    const int64_t list = int64_t{blockIdx.x} * choice.grid.splits + split;
    int size = 0;
#pragma unroll 4
    for (int first = 0; first < choice.lists.capacity; first += kWarp) {
      const int i = first + lane_id();
      const int tile = tile_at(split, i);
      const bool enters =
          i < choice.lists.capacity && tile < choice.corpus_tiles && is_wanted(tile);
      push_lanes(choice.lists.tiles + list * choice.lists.capacity, size, enters, tile);
    }
    if (lane_id() == 0) choice.lists.sizes[list] = size;
    total += size;
  }
  return total;
}

__global__ void __launch_bounds__(kListThreads)
    list_near_tiles(const TileChoice choice, const int64_t* near, bool* flags) {
  constexpr uint32_t kGoldenRatio = 0x9e3779b9U;
  flags += int64_t{blockIdx.x} * choice.corpus_tiles;
  for (int tile = threadIdx.x; tile < choice.corpus_tiles; tile += kListThreads) {
    flags[tile] = tile * kGoldenRatio <= UINT32_MAX / choice.sampling;
  }
  __syncthreads();
  if (threadIdx.x < kBlockTiles * kNearTiles) {
    const int64_t tile = near[blockIdx.x * kBlockTiles * kNearTiles + threadIdx.x];
    if (tile >= 0) flags[tile] = true;
  }
  __syncthreads();
  // A run of tiles may hold all the best pairs, which in one split would hide one another.
  list_tiles(
      choice, [&](int split, int i) { return i * choice.grid.splits + split; },
      [&](int tile) { return flags[tile]; });
}

__global__ void __launch_bounds__(kListThreads)
    list_reachable_tiles(const TileChoice choice, const float* corpus_extents,
                         const float* query_extents, int64_t* skipped) {
  const auto is_reachable = [&](int tile) {
    bool reaches = false;
#pragma unroll
    for (int which = 0; which < kBlockTiles; ++which) {
      const int64_t place =
          (int64_t{blockIdx.x} * kBlockTiles + which) * choice.corpus_tiles + tile;
      // NaN comes only from a tile without rows.
      reaches |= corpus_extents[place] + query_extents[place] >= 0;
    }
    return reaches;
  };
  // Splits that run together stay within one run of tiles, and so share them in the cache.
  const int listed = list_tiles(
      choice, [&](int split, int i) { return split * choice.lists.capacity + i; }, is_reachable);
  if (skipped && lane_id() == 0) {
    add_atomically(skipped, (threadIdx.x == 0 ? choice.corpus_tiles : 0) - listed);
  }
}

}  // namespace

void launch_summarise_corpus(const FilterWork<float>& work, const TileSummaries& summaries,
                             Device device) {
  summarise_corpus<<<summaries.count, kTileRows, 0, device.stream>>>(work, summaries);
}

void launch_summarise_queries(const FilterWork<float>& work, const TileSummaries& summaries,
                              Device device) {
  summarise_queries<<<summaries.count, kTileRows, 0, device.stream>>>(work, summaries);
}

void launch_add_radii(const Chunk& chunk, const TileSummaries& summaries, Device device) {
  add_radii<<<summaries.count, kTileRows, 0, device.stream>>>(chunk, summaries.reaches);
}

void launch_list_near_tiles(const TileChoice& choice, const int64_t* near, bool* flags,
                            Device device) {
  list_near_tiles<<<choice.blocks, kListThreads, 0, device.stream>>>(choice, near, flags);
}

void launch_list_reachable_tiles(const TileChoice& choice, const float* corpus_extents,
                                 const float* query_extents, int64_t* skipped, Device device) {
  list_reachable_tiles<<<choice.blocks, kListThreads, 0, device.stream>>>(choice, corpus_extents,
                                                                          query_extents, skipped);
}

}  // namespace torch_knn::cuda
