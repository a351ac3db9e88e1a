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

struct RowSource {
  TypedRow<float> row;  // Null data gives a row of zeros.
  const float* centre;  // Starts on 16 bytes, and is padded with zeros; or null for the origin.
  int width;
  bool aligned;

  // Calls visit(cell, values, centre) for this thread's cells, with zeros past the width.
  template <int kLanes, class Visit>
  __device__ __forceinline__ void for_each_cell(int cell_count, Visit visit) const {
    const auto read = [&](int cell, bool is_whole) {
      Vec4<float> values[2] = {};
      Vec4<float> centres[2] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int column = cell * kCellColumns + half * kVecSize;
        if (!is_whole && !(row.data && column < width)) continue;
        values[half] = is_whole ? load_vec4(row.values(), column, width, true)
                                : load_vec4(row, column, width, aligned);
        if (centre) centres[half] = load_vec4(centre, column, width, true);
      }
      visit(cell, values, centres);
    };
    // Whole cells of floats need no branch, so the loads of several are in flight together.
    const int whole_cells = row.data && aligned && !row.is_narrow() ? width / kCellColumns : 0;
    int cell = threadIdx.x % kLanes;
#pragma unroll 4
    for (; cell < whole_cells; cell += kLanes) read(cell, true);
    for (; cell < cell_count; cell += kLanes) read(cell, false);
  }
};

// Packs convert(value, centre) for each column. Returns the squared norm of what Format::store
// leaves of those.
template <class Format, int kLanes, class Convert>
__device__ __forceinline__ float pack_row(const RowSource& source, uint4* cells, int cell_count,
                                          Convert convert) {
  float square = 0;
  source.for_each_cell<kLanes>(cell_count, [&](int cell, const auto& values, const auto& centre) {
    float packed[kCellColumns];
#pragma unroll
    for (int i = 0; i < kCellColumns; ++i) {
      packed[i] = convert(values[i / kVecSize].values[i % kVecSize],
                          centre[i / kVecSize].values[i % kVecSize]);
    }
    Format::store(cells, cell, packed);
#pragma unroll
    for (const float value : packed) square = fmaf(value, value, square);
  });
  return sum_lanes<kLanes>(square);
}

}  // namespace torch_knn::cuda
