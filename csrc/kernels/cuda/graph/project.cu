#include "kernels/cuda/graph/graph.h"
#include "kernels/cuda/graph/project.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = 256;

// Each lane looks up one place, and its team then projects those of all its lanes.
template <bool kAligned>
__global__ void __launch_bounds__(kThreads) project_level(const graph::Level level, int64_t* keys) {
  const graph::Trees& trees = level.trees;
  const int64_t count = trees.count * trees.rows;
  const int64_t place = min(thread_in_grid(), count - 1);
  const int64_t node =
      place / trees.rows * level.width_in_nodes() + trees.node_of(level.level, place % trees.rows);
  const graph::Split split = level.split(node);
  const int32_t row = trees.orders[place];
  float projection = 0;
#pragma unroll 2
  for (int r = 0; r < kTeamLanes; ++r) {
    const auto its = [&](int32_t own) {
      return level.row(__shfl_sync(kAllLanes, own, r, kTeamLanes));
    };
    const float sum = project(its(row), its(split.from), its(split.to), level.width, kAligned);
    if (threadIdx.x % kTeamLanes == r) projection = sum;
  }
  if (thread_in_grid() < count) keys[place] = node << 32 | ordered_bits(projection);
}

}  // namespace

void launch_project(const graph::Level& level, int64_t* keys, Device device) {
  const auto kernel = is_aligned(RowsView<float>{level.values, 0, level.width})
                          ? project_level<true>
                          : project_level<false>;
  kernel<<<ceil_div(level.trees.count * level.trees.rows, kThreads), kThreads, 0, device.stream>>>(
      level, keys);
}

}  // namespace torch_knn::cuda
