#include <cuda_fp16.h>

#include "kernels/cuda/core/vec4.cuh"
#include "kernels/cuda/core/warp.cuh"
#include "kernels/cuda/distance/pairwise.h"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kSample = 9;
// A row's lanes each take one cell of 8 columns in a slice.
constexpr int kLanes = 4;
constexpr int kCell = 8;

// Any centre is correct, and a near one leaves fewer pairs to redo.
__global__ void __launch_bounds__(kThreads)
    choose_centres(const SplitRows rows, int64_t count, float* centres) {
  const int64_t width = rows.source.width;
  for (int64_t place = thread_in_grid(); place < count * width; place += threads_in_grid()) {
    float values[kSample];
#pragma unroll
    for (int i = 0; i < kSample; ++i) {
      const int64_t row = place / width * rows.part_size + rows.part_size * i / kSample;
      const float value = rows.source[row].values[place % width];
      values[i] = isfinite(value) ? value : 0;
    }
    // The mean of the middle values is nearer than the median, and as safe from an outlier or two.
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kSample; ++i) {
      int rank = 0;
#pragma unroll
      for (int j = 0; j < kSample; ++j) {
        rank += values[j] < values[i] || (values[j] == values[i] && j < i);
      }
      sum += rank >= 2 && rank < kSample - 2 ? values[i] / (kSample - 4) : 0;
    }
    centres[place] = sum;
  }
}

struct CentredRow {
  Row<float> row;  // Null values give zeros.
  const float* centre;
  int64_t width;
  bool aligned;

  __device__ void read(int first, float (&values)[kCell]) const {
#pragma unroll
    for (int half = 0; half < kCell; half += kVecSize) {
      Vec4<float> vec = {};
      Vec4<float> offsets = {};
      if (row.values && first + half < width) {
        vec = load_vec4(row.values, first + half, width, aligned);
        if (centre) offsets = load_vec4(centre, first + half, width, aligned);
      }
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) {
        values[half + i] = vec.values[i] * row.inverse_norm - offsets.values[i];
      }
    }
  }
};

__global__ void __launch_bounds__(kThreads)
    split_rows(const SplitRows rows, const float* centres, int64_t centre_count) {
  const int64_t padded_size = rows.tiles_per_part() * kPairwiseTile;
  const int slices = rows.slices_per_tile();
  const int lane = threadIdx.x % kLanes;
  for (int64_t slot = thread_in_grid() / kLanes; slot < rows.parts * padded_size;
       slot += threads_in_grid() / kLanes) {
    const int64_t part = slot / padded_size;
    const int64_t offset = slot % padded_size;
    const CentredRow source = {
        offset < rows.part_size ? rows.source[part * rows.part_size + offset]
                                : Row<float>{nullptr, 1},
        centre_count > 0 ? centres + part % centre_count * rows.source.width : nullptr,
        rows.source.width, is_aligned(rows.source)};
    float values[kCell];
    float largest = 0;
    double square = 0;
    for (int slice = 0; slice < slices; ++slice) {
      source.read(slice * kSliceColumns + lane * kCell, values);
#pragma unroll
      for (const float value : values) {
        largest = fmaxf(largest, fabsf(value));
        square = fma(double{value}, double{value}, square);
      }
    }
    largest = max_lanes<kLanes>(largest);
    square = sum_lanes<kLanes>(square);
    // Within these squares, nothing that follows overflows or underflows.
    const bool is_usable =
        (square == 0 || (square > 0x1p-80 && square < 0x1p120)) && source.row.inverse_norm != 0;
    // The largest value lands in [2^13, 2^14), so the low halves keep their digits too.
    const int exponent = is_usable && largest > 0 ? ilogbf(largest) - 13 : 0;
    if (lane == 0) {
      rows.rows[slot] = {is_usable ? static_cast<float>(square) : kNaN<float>, ldexpf(1, exponent)};
    }

    auto* cells =
        reinterpret_cast<uint4*>(rows.slices + slot / kPairwiseTile * slices * kSliceBytes) +
        lane * kPairwiseTile + slot % kPairwiseTile;
    for (int slice = 0; slice < slices; ++slice, cells += kSliceBytes / sizeof(uint4)) {
      source.read(slice * kSliceColumns + lane * kCell, values);
      alignas(16) __half halves[2][kCell];
#pragma unroll
      for (int i = 0; i < kCell; ++i) {
        const float scaled = is_usable ? values[i] * ldexpf(1, -exponent) : 0;
        halves[0][i] = __float2half_rn(scaled);
        halves[1][i] = __float2half_rn(scaled - __half2float(halves[0][i]));
      }
      cells[0] = *reinterpret_cast<const uint4*>(halves[0]);
      cells[kLanes * kPairwiseTile] = *reinterpret_cast<const uint4*>(halves[1]);
    }
  }
}

}  // namespace

void launch_choose_centres(const SplitRows& rows, int64_t count, float* centres, Device device) {
  choose_centres<<<blocks_for(count * rows.source.width, kThreads), kThreads, 0, device.stream>>>(
      rows, count, centres);
}

void launch_split_rows(const SplitRows& rows, const float* centres, int64_t centre_count,
                       Device device) {
  const int64_t threads = rows.parts * rows.tiles_per_part() * kPairwiseTile * kLanes;
  split_rows<<<blocks_for(threads, kThreads), kThreads, 0, device.stream>>>(rows, centres,
                                                                            centre_count);
}

}  // namespace torch_knn::cuda
