#pragma once

// A pass in which a warp takes each task. A Stream's scan() offers it the task's candidates.

#include "kernels/cuda/select/select.h"
#include "kernels/cuda/select/selector.cuh"

namespace torch_knn::cuda {

inline constexpr int kWarpPassThreads = 4 * kWarp;

template <class T>
using WarpfulSelector = LaneSelector<T, 1>;

template <class Stream, class T>
__global__ void __launch_bounds__(kWarpPassThreads)
    select_rows(const __grid_constant__ Stream stream, const __grid_constant__ SelectPass<T> pass) {
  // Neighbouring warps take the same split, and so may share a corpus in the cache.
  for (int64_t task = warp_in_grid(); task < pass.rows * pass.splits; task += warps_in_grid()) {
    const int64_t row = task % pass.rows;
    const int64_t split = task / pass.rows;
    auto selector = WarpfulSelector<T>::create(pass.space, 0, 0);
    stream.scan(row, split, pass, selector);
    for (int64_t i = lane_id(); i < pass.places(); i += kWarp) {
      pass.write(row, split, i, selector[i]);
    }
    __syncwarp();
  }
}

template <class Stream, class T>
void launch_warp_pass(const Stream& stream, const SelectPass<T>& pass, Device device) {
  select_rows<<<blocks_for(pass.rows * pass.splits * kWarp, kWarpPassThreads), kWarpPassThreads, 0,
                device.stream>>>(stream, pass);
}

}  // namespace torch_knn::cuda
