#include "kernels/cuda/distance/pairwise.h"
#include "kernels/cuda/tile/pack.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kSample = 9;
constexpr int kLanes = 4;

// Any centre is correct, and a near one leaves fewer pairs to redo.
__global__ void __launch_bounds__(kThreads)
    choose_centres(const SplitRows rows, int64_t count, float* centres) {
  const int64_t width = rows.slices() * kSliceColumns;
  for (int64_t place = thread_in_grid(); place < count * width; place += threads_in_grid()) {
    float values[kSample];
    const int64_t column = place % width;
    rows.source[0].visit([&](const auto* first) {
#pragma unroll
      for (int i = 0; i < kSample; ++i) {
        const int64_t row = place / width * rows.part_size + rows.part_size * i / kSample;
        const float value =
            column < rows.source.width ? float(first[row * rows.source.width + column]) : 0;
        values[i] = isfinite(value) ? value : 0;
      }
    });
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

__global__ void __launch_bounds__(kThreads)
    split_rows(const SplitRows rows, const float* centres, int64_t centre_count) {
  const int64_t padded_size = rows.tiles_per_part() * kTileRows;
  const int columns = rows.slices() * kSliceColumns;
  for (int64_t slot = thread_in_grid() / kLanes; slot < rows.parts * padded_size;
       slot += threads_in_grid() / kLanes) {
    const int64_t part = slot / padded_size;
    const int64_t offset = slot % padded_size;
    const RowSource<float> source = {
        offset < rows.part_size ? rows.source[part * rows.part_size + offset]
                                : TypedRow<float>{nullptr, 1},
        centre_count > 0 ? centres + part % centre_count * columns : nullptr,
        static_cast<int>(rows.source.width), is_aligned(rows.source)};
    const auto centred = [&](float value, float centre) {
      return value * source.row.inverse_norm - centre;
    };
    float largest = 0;
    double square = 0;
    source.for_each_cell<kLanes>(columns / kCellColumns, [&](int, const auto& given) {
#pragma unroll
      for (int i = 0; i < kCellColumns; ++i) {
        const float value = centred(given.value(i), given.centre(i));
        largest = fmaxf(largest, fabsf(value));
        square = fma(double{value}, double{value}, square);
      }
    });
    largest = max_lanes<kLanes>(largest);
    square = sum_lanes<kLanes>(square);
    // Within these squares, nothing that follows overflows or underflows.
    const bool is_usable =
        (square == 0 || (square > 0x1p-80 && square < 0x1p120)) && source.row.inverse_norm != 0;
    // The largest value lands in [2^13, 2^14), so the low halves keep their digits too.
    const int exponent = is_usable && largest > 0 ? ilogbf(largest) - 13 : 0;
    if (threadIdx.x % kLanes == 0) {
      rows.rows[slot] = {is_usable ? static_cast<float>(square) : kNaN<float>, ldexpf(1, exponent)};
    }
    pack_row<SplitFp16, kLanes>(source, first_cell(rows.tiles, slot, rows.steps()),
                                columns / kCellColumns, [&](float value, float centre) {
                                  return is_usable ? centred(value, centre) * ldexpf(1, -exponent)
                                                   : 0;
                                });
  }
}

}  // namespace

void launch_choose_centres(const SplitRows& rows, int64_t count, float* centres, Device device) {
  choose_centres<<<blocks_for(count * rows.slices() * kSliceColumns, kThreads), kThreads, 0,
                   device.stream>>>(rows, count, centres);
}

void launch_split_rows(const SplitRows& rows, const float* centres, int64_t centre_count,
                       Device device) {
  const int64_t threads = rows.parts * rows.tiles_per_part() * kTileRows * kLanes;
  split_rows<<<blocks_for(threads, kThreads), kThreads, 0, device.stream>>>(rows, centres,
                                                                            centre_count);
}

}  // namespace torch_knn::cuda
