// The pairs of a window that the tensor cores left to the distance function.

#include "kernels/cuda/distance/window_gradient.cuh"
#include "kernels/cuda/softmin/warp_pairs.cuh"

namespace torch_knn::cuda {
namespace {

// A warp takes a query.
template <Term kTerm>
__global__ void __launch_bounds__(kWindowThreads, 1)
    add_near_pairs(const __grid_constant__ SoftminWindow scan,
                   const __grid_constant__ SoftminSums<float> work,
                   const SoftSum<float>* partials) {
  const Window& window = scan.window;
  const int64_t queries = window.items.size * window.query.taken.size;
  if (warp_in_grid() >= queries) return;
  const int item = int(warp_in_grid()) / int(window.query.taken.size);
  const int row = warp_in_grid() - item * window.query.taken.size;
  prefetch_near(window, Side::Query, item, row);
  const int64_t number = window.items.begin + item;
  const int64_t offset = window.query.offset_of(row);
  const float rate = work.softmin.temperature.rate();
  SoftSum<float> sum;
  for (int split = lane_id(); split < scan.splits; split += kWarp) {
    sum.merge(partials[split * queries + warp_in_grid()], rate);
  }
  for_each_near(window, Side::Query, item, row, [&](int64_t near) {
    sum.add(WarpPairs<kTerm, 1, float>(work.softmin, Side::Query, number, offset, near).costs,
            rate);
  });
  sum = merge_lanes<kWarp>(sum, rate);
  if (lane_id() != 0 || offset >= window.query.part_size) return;
  SoftSum<float>& total = work.sums[window.query.first_row(number) + offset];
  if (window.corpus.taken.begin > 0) sum.merge(total, rate);
  total = sum;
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
  const unsigned blocks = blocks_for(window.tasks() * kWindowQueryRows * kWarp, kWindowThreads);
  visit_product_term(window.window.metric, [&](auto term) {
    add_near_pairs<term.value>
        <<<blocks, kWindowThreads, 0, device.stream>>>(window, work, partials);
  });
}

void launch_finish_softmin(const Window& window, const SoftminUpstream<float>& work,
                           WindowGradients gradients, Device device) {
  launch_finish_gradients(window, gradients, MeasuredPairs{work}, device);
}

}  // namespace torch_knn::cuda
