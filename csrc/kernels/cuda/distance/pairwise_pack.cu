#include "kernels/cuda/distance/split_row.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kLanes = 4;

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
    const SplitRow row = measure_for_split<kLanes>(source, columns);
    if (threadIdx.x % kLanes == 0) rows.rows[slot] = row;
    pack_row<SplitFp16, kLanes>(source, first_cell(rows.tiles, slot, rows.steps()),
                                columns / kCellColumns, scaled_for_split(source, row));
  }
}

}  // namespace

void launch_split_rows(const SplitRows& rows, const float* centres, int64_t centre_count,
                       Device device) {
  const int64_t threads = rows.parts * rows.tiles_per_part() * kTileRows * kLanes;
  split_rows<<<blocks_for(threads, kThreads), kThreads, 0, device.stream>>>(rows, centres,
                                                                            centre_count);
}

}  // namespace torch_knn::cuda
