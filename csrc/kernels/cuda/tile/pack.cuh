#pragma once

// Packs rows into tiles. kLanes threads share a row, and take its cells in turn.

#include "kernels/cuda/core/vec4.cuh"
#include "kernels/cuda/tile/formats.cuh"

namespace torch_knn::cuda {

// A packed row's cells lie kTileRows apart, from this one on.
__device__ inline uint4* first_cell(char* tiles, int64_t position, int steps) {
  return reinterpret_cast<uint4*>(tiles + position / kTileRows * steps * kStepBytes) +
         position % kTileRows;
}

// Some consecutive columns of a row, and of its centre.
template <class T, int kColumns>
struct SourceCell {
  Vec4<T> values[kColumns / kVecSize];
  Vec4<T> centres[kColumns / kVecSize];

  __device__ T value(int i) const { return values[i / kVecSize].values[i % kVecSize]; }
  __device__ T centre(int i) const { return centres[i / kVecSize].values[i % kVecSize]; }
};

template <class T>
struct RowSource {
  TypedRow<T> row;  // Null data gives a row of zeros.
  const T* centre;  // Starts on 16 bytes, and is padded with zeros; or null for the origin.
  int width;
  bool aligned;

  // Calls visit(cell, source) for this thread's cells, with zeros past the width.
  template <int kLanes, int kColumns = kCellColumns, class Visit>
  __device__ __forceinline__ void for_each_cell(int cell_count, Visit visit) const {
    constexpr int kVecs = kColumns / kVecSize;
    const auto read = [&](const auto* values, int cell, bool is_whole, auto& source) {
#pragma unroll
      for (int i = 0; i < kVecs; ++i) {
        const int column = cell * kColumns + i * kVecSize;
        if (!is_whole && !(values && column < width)) continue;
        source.values[i] = load_vec4(values, column, width, is_whole || aligned);
        // An ordinary load, since the same kernel may have written it.
        if (centre) source.centres[i] = *reinterpret_cast<const Vec4<T>*>(centre + column);
      }
    };
    // Whole cells of the working type need no branch, so the loads of several are in flight
    // together.
    const int whole_cells = row.data && aligned ? width / kColumns : 0;
    constexpr int kUnroll = 32 / sizeof(T) / kVecs;
    int cell = threadIdx.x % kLanes;
#pragma unroll kUnroll
    for (; cell < (row.is_narrow() ? 0 : whole_cells); cell += kLanes) {
      SourceCell<T, kColumns> source = {};
      read(row.values(), cell, true, source);
      visit(cell, source);
    }
#pragma unroll 1
    for (; cell < cell_count; cell += kLanes) {
      SourceCell<T, kColumns> source = {};
      row.visit([&](const auto* values) {
        cell < whole_cells ? read(values, cell, true, source) : read(values, cell, false, source);
      });
      visit(cell, source);
    }
  }
};

// Packs convert(value, centre) for each column. Returns the squared norm of what Format::store
// leaves of those.
template <class Format, int kLanes, class T, class Convert>
__device__ __forceinline__ float pack_row(const RowSource<T>& source, uint4* cells, int cell_count,
                                          Convert convert) {
  float square = 0;
  source.template for_each_cell<kLanes>(cell_count, [&](int cell, const auto& given) {
    float packed[kCellColumns];
#pragma unroll
    for (int i = 0; i < kCellColumns; ++i) packed[i] = convert(given.value(i), given.centre(i));
    Format::store(cells, cell, packed);
#pragma unroll
    for (const float value : packed) square = fmaf(value, value, square);
  });
  return sum_lanes<kLanes>(square);
}

}  // namespace torch_knn::cuda
