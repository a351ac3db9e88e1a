#include "kernels/cuda/distance/split_row.cuh"
#include "kernels/cuda/distance/window.h"
#include "kernels/cuda/tile/split_formats.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kLanes = 4;

__device__ TypedRow<float> row_at(const Window& window, const WindowSide& own, int64_t item,
                                  int64_t slot) {
  const int64_t offset = own.packed.begin + slot;
  return offset < own.part_size ? own.source[own.first_row(window.items.begin + item) + offset]
                                : TypedRow<float>{nullptr, 1};
}

// A thread's sums in a fragment are two of every eight rows of a tile. Corpus rows are packed so
// that those are eight consecutive ones of every 32.
__device__ int64_t place_in_tile(int64_t slot) {
  return slot / 32 * 32 + slot % 8 / 2 * 8 + slot % 32 / 8 * 2 + slot % 2;
}

__global__ void __launch_bounds__(kThreads)
    pack_rows(const __grid_constant__ Window window, Side side) {
  const WindowSide& own = window.own(side);
  const int cell_count = window.joined_steps() / 3 * kStepCells;
  for (int64_t slot = thread_in_grid() / kLanes; slot < window.items.size * own.packed.size;
       slot += threads_in_grid() / kLanes) {
    const int64_t item = slot / own.packed.size;
    const RowSource<float> source = {row_at(window, own, item, slot % own.packed.size),
                                     window.centre(item), window.width(), is_aligned(own.source)};
    const SplitRow row = measure_for_split<kLanes>(source, cell_count * kCellColumns);
    if (threadIdx.x % kLanes == 0) own.rows[slot] = row;
    if (!own.tiles) continue;
    const bool is_query = side == Side::Query;
    uint4* cells =
        first_cell(own.tiles, is_query ? slot : place_in_tile(slot), window.joined_steps());
    const auto convert = scaled_for_split(source, row);
    source.for_each_cell<kLanes>(cell_count, [&](int cell, const auto& given) {
      float values[kCellColumns];
#pragma unroll
      for (int i = 0; i < kCellColumns; ++i) values[i] = convert(given.value(i), given.centre(i));
      JoinedFp16::store(cells, cell, cell_count, is_query, values);
    });
  }
}

// A thread takes one column of eight rows, which is a cell of the transpose.
__global__ void __launch_bounds__(kHasMma ? kThreads : kWarp)
    pack_columns(const __grid_constant__ Window window, Side side) {
  if constexpr (kHasMma) {
    constexpr int kSliceCells = kSliceColumns / kCellColumns;
    const WindowSide& own = window.own(side);
    const int64_t cells = own.packed.size / kCellColumns;
    for (int64_t block = blockIdx.x; block < window.items.size * window.column_tiles() * cells;
         block += gridDim.x) {
      const int64_t first_slot = block % cells * kCellColumns;
      const int64_t item = block / cells / window.column_tiles();
      const int column = block / cells % window.column_tiles() * kTileRows + threadIdx.x;
      const float centre = window.centres ? window.centre(item)[column] : 0;
      float values[kCellColumns];
      own.source[0].visit([&](const auto* first) {
#pragma unroll
        for (int i = 0; i < kCellColumns; ++i) {
          const TypedRow<float> row = row_at(window, own, item, first_slot + i);
          const float value = row.data && column < window.width()
                                  ? float(static_cast<decltype(first)>(row.data)[column])
                                  : 0;
          const bool is_usable = !isnan(own.rows[item * own.packed.size + first_slot + i].square);
          values[i] = is_usable ? value * row.inverse_norm - centre : 0;
        }
      });
      const Bf16Halves halves(values);
      uint4* target = reinterpret_cast<uint4*>(own.transposed) +
                      (block + block / kSliceCells * kSliceCells) * kTileRows + threadIdx.x;
      target[0] = halves.high;
      target[kSliceCells * kTileRows] = halves.low;
    }
  }
}

}  // namespace

void launch_pack_window(const Window& window, Side side, Device device) {
  const int64_t slots = window.items.size * window.own(side).packed.size;
  pack_rows<<<blocks_for(slots * kLanes, kThreads), kThreads, 0, device.stream>>>(window, side);
  if (!window.own(side).transposed) return;
  const unsigned blocks = blocks_for(slots / kCellColumns * window.column_tiles(), 1);
  pack_columns<<<blocks, kTileRows, 0, device.stream>>>(window, side);
}

}  // namespace torch_knn::cuda
