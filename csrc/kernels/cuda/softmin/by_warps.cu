#include "kernels/cuda/distance/warp_gradient.cuh"
#include "kernels/cuda/softmin/warp_pairs.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = kSoftminThreads;

// A warp's own rows, and its split of the other side's.
struct WarpTask {
  int64_t item;
  int64_t offset;
  int64_t first_row;
  int count;
  Span others;

  __device__ int64_t other_at(int64_t done) const {
    return done + lane_id() < others.size ? others.begin + done + lane_id() : -1;
  }
};

template <class T, class Visit>
__device__ __forceinline__ void for_each_task(const Softmin<T>& softmin, Side side, int64_t splits,
                                              Visit visit) {
  const Partition& own = softmin.parts(side);
  for (int64_t block = warp_in_grid(); block < own.block_count(kWarpRows);
       block += warps_in_grid()) {
    const BlockPlace place = own.locate(block, kWarpRows);
    const Span part = own.span(place.part);
    if (place.offset >= part.size) continue;
    visit(WarpTask{
        place.part, place.offset, part.begin + place.offset,
        static_cast<int>(min(part.size - place.offset, int64_t{kWarpRows})),
        split_of(softmin.parts(opposite(side)).span(place.part).size, blockIdx.y, splits, kWarp)});
  }
}

template <class T>
inline constexpr int kBlocks = sizeof(T) == sizeof(float) ? 3 : 2;  // On one multiprocessor.

template <Term kTerm, class T>
__global__ void __launch_bounds__(kThreads, kBlocks<T>)
    sum_by_warps(const __grid_constant__ SoftminSums<T> work) {
  const T rate = work.softmin.temperature.rate();
  for_each_task(work.softmin, Side::Query, work.splits, [&](const WarpTask& task) {
    SoftSum<T> sums[kWarpRows];
    for (int64_t done = 0; done < task.others.size; done += kWarp) {
      const WarpPairs<kTerm, kWarpRows, T> pairs(work.softmin, Side::Query, task.item, task.offset,
                                                 task.other_at(done));
#pragma unroll
      for (int r = 0; r < kWarpRows; ++r) sums[r].template add<1>({pairs.costs[r]}, rate);
    }
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) {
      const SoftSum<T> sum = merge_lanes<kWarp>(sums[r], rate);
      if (lane_id() != 0 || r >= task.count) continue;
      work.sums[blockIdx.y * work.softmin.search.query.rows + task.first_row + r] = sum;
    }
  });
}

template <Term kTerm, class T>
__global__ void __launch_bounds__(kThreads, kBlocks<T>)
    gradient_by_warps(const __grid_constant__ SoftminGradient<T> work) {
  const Softmin<T>& softmin = work.softmin;
  const TypedRows<T>& own = softmin.rows(work.side);
  const T rate = softmin.temperature.rate();
  for_each_task(softmin, work.side, work.splits, [&](const WarpTask& task) {
    const int64_t first = blockIdx.y * own.rows + task.first_row;
    T weights[kWarpRows] = {};
    for (int64_t done = 0; done < task.others.size; done += kWarp) {
      const WarpPairs<kTerm, kWarpRows, T> pairs(softmin, work.side, task.item, task.offset,
                                                 task.other_at(done));
      PairGrad<T> grads[kWarpRows];
#pragma unroll
      for (int r = 0; r < kWarpRows; ++r) {
        grads[r] = pairs.grad(work, work.side, r, rate);
        weights[r] += grads[r].upstream;
      }
      if (!work.of_rows) continue;
      add_pair_grads<kTerm>(softmin.search.metric, own, task.first_row, task.count,
                            softmin.rows(opposite(work.side)), pairs.other_row, grads,
                            work.of_rows + first * own.width);
    }
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) {
      const T weight = sum_lanes<kWarp>(weights[r]);
      if (work.of_biases && lane_id() == 0 && r < task.count) work.of_biases[first + r] += weight;
    }
  });
}

dim3 grid_for(const Partition& own, int64_t splits) {
  return {blocks_for(own.block_count(kWarpRows) * kWarp, kThreads), static_cast<unsigned>(splits)};
}

}  // namespace

template <class T>
void launch_softmin_by_warps(const SoftminSums<T>& work, Device device) {
  const dim3 grid = grid_for(work.softmin.parts(Side::Query), work.splits);
  visit_product_term(work.softmin.search.metric, [&](auto term) {
    sum_by_warps<term.value><<<grid, kThreads, 0, device.stream>>>(work);
  });
}

template <class T>
void launch_softmin_gradient_by_warps(const SoftminGradient<T>& work, Device device) {
  const dim3 grid = grid_for(work.softmin.parts(work.side), work.splits);
  visit_product_term(work.softmin.search.metric, [&](auto term) {
    gradient_by_warps<term.value><<<grid, kThreads, 0, device.stream>>>(work);
  });
}

TORCH_KNN_INSTANTIATE(launch_softmin_by_warps);
TORCH_KNN_INSTANTIATE(launch_softmin_gradient_by_warps);

}  // namespace torch_knn::cuda
