#pragma once

// A thread block finds about the k-th highest of some scores, for any k.

#include "kernels/cuda/select/block_buffer.cuh"
#include "kernels/cuda/select/kth_highest.cuh"

namespace torch_knn::cuda {

// A score that k finite ones reach, and few more; -inf if there are fewer.
template <class ScoreAt>
__device__ __noinline__ float near_kth_highest_of(ScoreAt score_at, int count, int k) {
  using block_selection::reduce;
  const auto count_reaching = [&](uint32_t pivot) {
    int reaching = 0;
#pragma unroll 8
    for (int i = threadIdx.x; i < count; i += blockDim.x) reaching += key_of(score_at(i)) >= pivot;
    return reduce(reaching, 0, [](int value) { return count_lanes(value); });
  };
  uint32_t low = UINT32_MAX;
  uint32_t high = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    const uint32_t key = key_of(score_at(i));
    low = key > 0 ? min(low, key) : low;
    high = max(high, key);
  }
  const auto least = [](uint32_t value) { return min_lanes(value); };
  low = reduce(low, UINT32_MAX, least);
  high = ~reduce(~high, UINT32_MAX, least);
  int kept = count_reaching(low);
  if (kept < k) return -kInfinity<float>;
  for (int step = 0; low < high && kept > k + k / 64; ++step) {
    // Halving the range of the values mostly ends sooner, but only halving that of the keys must
    // end.
    const uint32_t mean =
        ordered_bits(from_ordered_bits<float>(low) / 2 + from_ordered_bits<float>(high) / 2);
    const uint32_t pivot = step < 12 && mean > low && mean <= high ? mean : high - (high - low) / 2;
    const int reaching = count_reaching(pivot);
    if (reaching < k) {
      high = pivot - 1;
    } else {
      low = pivot;
      kept = reaching;
    }
  }
  return from_ordered_bits<float>(low);
}

__device__ inline float near_kth_highest(const float* scores, int count, int k) {
  return near_kth_highest_of([scores](int i) { return scores[i]; }, count, k);
}

}  // namespace torch_knn::cuda
