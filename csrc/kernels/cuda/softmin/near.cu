// The pairs of a window that the tensor cores left to the distance function.

#include "kernels/cuda/distance/window_near.cuh"
#include "kernels/cuda/softmin/warp_pairs.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = 128;

// A thread takes a query.
__global__ void __launch_bounds__(kThreads)
    add_partials(const __grid_constant__ SoftminWindow scan,
                 const __grid_constant__ SoftminSums<float> work, const SoftSum<float>* partials) {
  const Window& window = scan.window;
  const int rows = window.query.taken.size;
  const int place = thread_in_grid();
  const int64_t offset = window.query.offset_of(place % rows);
  if (offset >= window.query.part_size) return;
  SoftSum<float>& total =
      work.sums[window.query.first_row(window.items.begin + place / rows) + offset];
  SoftSum<float> sum = window.corpus.taken.begin > 0 ? total : SoftSum<float>{};
  const float rate = work.softmin.temperature.rate();
#pragma unroll 4
  for (int split = 0; split < scan.splits; ++split) {
    sum.merge(partials[split * window.items.size * rows + place], rate);
  }
  total = sum;
}

template <Term kTerm>
__global__ void __launch_bounds__(kNearThreads, kNearBlocks)
    add_near_costs(const __grid_constant__ Window window,
                   const __grid_constant__ SoftminSums<float> work) {
  for_each_taken_row(window, Side::Query, [&](int item, int row) {
    const int64_t number = window.items.begin + item;
    const int64_t offset = window.query.offset_of(row);
    const float rate = work.softmin.temperature.rate();
    SoftSum<float> sum;
    bool has_any = false;
    for_each_near(window, Side::Query, item, row, [&](int64_t near) {
      sum.add(WarpPairs<kTerm, 1, float>(work.softmin, Side::Query, number, offset, near).costs,
              rate);
      has_any = true;
    });
    if (!has_any) return;
    sum = merge_lanes<kWarp>(sum, rate);
    if (lane_id() == 0) work.sums[window.query.first_row(number) + offset].merge(sum, rate);
  });
}

struct MeasuredPairs {
  SoftminUpstream<float> work;

  template <Term kTerm>
  __device__ PairGrad<float> grad(Side side, int64_t number, int64_t own, int64_t other) const {
    return WarpPairs<kTerm, 1, float>(work.softmin, side, number, own, other)
        .grad(work, side, 0, work.softmin.temperature.rate());
  }
};

}  // namespace

void launch_softmin_near(const SoftminWindow& window, const SoftminSums<float>& work,
                         const SoftSum<float>* partials, Device device) {
  const int64_t queries = window.tasks() * kWindowQueryRows;
  add_partials<<<queries / kThreads, kThreads, 0, device.stream>>>(window, work, partials);
  visit_product_term(window.window.metric, [&](auto term) {
    add_near_costs<term.value>
        <<<near_blocks(queries, device), kNearThreads, 0, device.stream>>>(window.window, work);
  });
}

void launch_softmin_near_gradients(const Window& window, const SoftminUpstream<float>& work,
                                   WindowGradients gradients, Device device) {
  launch_near_gradients(window, gradients, MeasuredPairs{work}, device);
}

}  // namespace torch_knn::cuda
