#include "kernels/cuda/core/warp.cuh"
#include "kernels/cuda/points/points.h"

namespace torch_knn::cuda {
namespace {

constexpr int kMaxThreads = 1024;

template <class T>
__device__ Candidate<T> best_of_warp(Candidate<T> own) {
#pragma unroll
  for (int offset = kWarp / 2; offset > 0; offset /= 2) {
    const Candidate<T> other = {__shfl_xor_sync(kAllLanes, own.rank, offset),
                                __shfl_xor_sync(kAllLanes, own.index, offset)};
    if (other < own) own = other;
  }
  return own;
}

// Every thread gets the result. Calls alternate in `turn`, so that one barrier serves.
template <class T>
__device__ Candidate<T> best_of_block(Candidate<T> own, int turn) {
  __shared__ Candidate<T> bests[2][kWarp];
  own = best_of_warp(own);
  if (lane_id() == 0) bests[turn][threadIdx.x / kWarp] = own;
  __syncthreads();
  return best_of_warp(lane_id() < blockDim.x / kWarp ? bests[turn][lane_id()]
                                                     : Candidate<T>::padding());
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads) sample_items(const Farthest<T> work) {
  int turn = 0;
  for (int64_t item = blockIdx.x; item < work.items.count; item += gridDim.x) {
    Candidate<T> last = Candidate<T>::padding();
    for (int64_t step = 0; step < work.samples; ++step, turn ^= 1) {
      last = best_of_block(
          work.best_of(item, step, last, {threadIdx.x, work.items.max_size}, blockDim.x), turn);
      if (threadIdx.x == 0) work.write(item, step, last);
    }
  }
}

// Finishes the step before, and unless that was the last, does this block's share of `step`.
template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    sample_step(const Farthest<T> work, int shares, int64_t step, const Candidate<T>* before,
                Candidate<T>* bests) {
  const int item = blockIdx.x / shares;
  const int share = blockIdx.x % shares;
  const Candidate<T> last =
      best_of_block(step > 0 && threadIdx.x < shares ? before[item * shares + threadIdx.x]
                                                     : Candidate<T>::padding(),
                    0);
  if (step > 0 && share == 0 && threadIdx.x == 0) work.write(item, step - 1, last);
  if (step == work.samples) return;
  const Span range = {int64_t{share} * blockDim.x + threadIdx.x, work.items.max_size};
  const Candidate<T> best =
      best_of_block(work.best_of(item, step, last, range, int64_t{shares} * blockDim.x), 1);
  if (threadIdx.x == 0) bests[blockIdx.x] = best;
}

}  // namespace

template <class T>
void launch_farthest(const Farthest<T>& work, int shares, Candidate<T>* bests, Device device) {
  if (shares == 1) {
    const int threads =
        std::clamp<int64_t>(round_up(work.items.mean_size() / 2, kWarp), 128, kMaxThreads);
    sample_items<<<blocks_for(work.items.count, 1), threads, 0, device.stream>>>(work);
    return;
  }
  const int64_t blocks = work.items.count * shares;
  for (int64_t step = 0; step <= work.samples; ++step) {
    sample_step<<<blocks, kMaxThreads, 0, device.stream>>>(
        work, shares, step, bests + (step + 1) % 2 * blocks, bests + step % 2 * blocks);
  }
}

TORCH_KNN_INSTANTIATE(launch_farthest);

}  // namespace torch_knn::cuda
