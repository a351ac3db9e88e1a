// Farthest points by steps that read every row.

#include "kernels/cuda/points/farthest.cuh"

namespace torch_knn::cuda {
namespace {

// After the first sample, of an item whose rows fit the block's registers.
template <int kAxes, class T>
__device__ void sample_held(const Farthest<T>& work, int64_t item, Candidate<T> last, int& turn) {
  constexpr int kHeld = kHeldPoints<T, kAxes>;
  const Span span = work.items.span(item);
  T points[kHeld][kAxes] = {};
  T gaps[kHeld];
#pragma unroll
  for (int slot = 0; slot < kHeld; ++slot) {
    const int index = slot * blockDim.x + threadIdx.x;
    gaps[slot] = index < span.size ? work.gaps[span.begin + index] : T(-1);
    if (gaps[slot] >= 0) load_point(work.rows, span.begin + index, points[slot]);
  }
  const SampleList samples(work, item);
  if (last.is_padding()) return samples.pad_from(1);
  for (int64_t step = 1; step < samples.size(); ++step) {
    T taken[kAxes];
    load_point(work.rows, span.begin + last.index, taken);
    // While the load is under way.
    const uint32_t distance = last.index - threadIdx.x;
#pragma unroll
    for (int slot = 0; slot < kHeld; ++slot) {
      if (distance == slot * blockDim.x) gaps[slot] = -1;
    }
    T greatest = -1;
    int farthest = 0;
#pragma unroll
    for (int slot = 0; slot < kHeld; ++slot) {
      gaps[slot] = fmin(gaps[slot], square_between(points[slot], taken));
      farthest = gaps[slot] > greatest ? slot : farthest;
      greatest = fmax(greatest, gaps[slot]);
    }
    last = best_of_block<T>({-greatest, farthest * blockDim.x + threadIdx.x}, turn);
    if (last.rank > 0) return samples.pad_from(step);
    samples.write(step, last.index);
  }
}

template <int kAxes, class T>
__global__ void __launch_bounds__(kMaxSamplingThreads)
    sample_items(const __grid_constant__ Farthest<T> work) {
  int turn = 0;
  for (int64_t item = blockIdx.x; item < work.items.count; item += gridDim.x) {
    const bool fits = work.rows.width <= kAxes &&
                      work.items.span(item).size <= blockDim.x * kHeldPoints<T, kAxes>;
    Candidate<T> last = Candidate<T>::padding();
    const int64_t steps = fits ? 1 : work.samples_of(item).size;
    for (int64_t step = 0; step < steps; ++step) {
      last = best_of_block(
          work.best_of(item, step, last, {threadIdx.x, work.items.max_size}, blockDim.x), turn);
      if (threadIdx.x == 0) work.write(item, step, last);
    }
    if (fits) sample_held<kAxes>(work, item, last, turn);
  }
}

// Finishes the step before, and unless that was the last, does this block's share of `step`.
template <class T>
__global__ void __launch_bounds__(kMaxSamplingThreads)
    sample_step(const Farthest<T> work, int shares, int64_t step, bool is_last,
                const Candidate<T>* before, Candidate<T>* bests) {
  const int item = blockIdx.x / shares;
  const int share = blockIdx.x % shares;
  if (step > work.samples_of(item).size) return;
  int turn = 0;
  const Candidate<T> last =
      best_of_block(step > 0 && threadIdx.x < shares ? before[item * shares + threadIdx.x]
                                                     : Candidate<T>::padding(),
                    turn);
  if (step > 0 && share == 0 && threadIdx.x == 0) work.write(item, step - 1, last);
  if (is_last || step == work.samples_of(item).size) return;
  const Span range = {int64_t{share} * blockDim.x + threadIdx.x, work.items.max_size};
  const Candidate<T> best =
      best_of_block(work.best_of(item, step, last, range, int64_t{shares} * blockDim.x), turn);
  if (threadIdx.x == 0) bests[blockIdx.x] = best;
}

}  // namespace

template <class T>
void launch_farthest_by_items(const Farthest<T>& work, Device device) {
  visit_either<kNarrowSpace, kWideSpace>(work.rows.width <= kNarrowSpace, [&](auto axes) {
    const int held = work.rows.width <= axes.value ? kHeldPoints<T, axes.value> : 2;
    // Ragged items differ, and some room lets most of them fit.
    const int64_t rows = std::min(work.items.max_size, 3 * work.items.mean_size());
    const int threads =
        std::clamp<int64_t>(round_up(ceil_div(rows, held), kWarp), 128, kMaxSamplingThreads);
    sample_items<axes.value><<<blocks_for(work.items.count, 1), threads, 0, device.stream>>>(work);
  });
}

template <class T>
void launch_farthest_by_steps(const Farthest<T>& work, int64_t steps, int shares,
                              Candidate<T>* bests, Device device) {
  const int64_t blocks = work.items.count * shares;
  for (int64_t step = 0; step <= steps; ++step) {
    sample_step<<<blocks, kMaxSamplingThreads, 0, device.stream>>>(
        work, shares, step, step == steps, bests + (step + 1) % 2 * blocks,
        bests + step % 2 * blocks);
  }
}

TORCH_KNN_INSTANTIATE(launch_farthest_by_items);
TORCH_KNN_INSTANTIATE(launch_farthest_by_steps);

}  // namespace torch_knn::cuda
