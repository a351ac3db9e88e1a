#pragma once

#include <concepts>

#include "kernels/common/parallel_for.h"
#include "kernels/cuda/core/warp.cuh"

namespace torch_knn::cuda {

// Items may differ much in cost, and small blocks spread the costly ones.
inline constexpr int kItemThreads = 128;
inline constexpr int kReductionThreads = 256;

template <class Kernel>
__global__ void __launch_bounds__(kItemThreads) run_items(Kernel kernel, int64_t count) {
  for (int64_t item = thread_in_grid(); item < count; item += threads_in_grid()) kernel(item);
}

// What OneThread is on the CPU.
struct WarpTeam {
  static constexpr int kSize = kWarp;

  template <class T, int kCount>
  struct Scratch {
    __device__ T* data() const {
      __shared__ T values[kItemThreads / kWarp][kCount];
      return values[threadIdx.x / kWarp];
    }
  };

  __device__ static int rank() { return lane_id(); }
  __device__ static void sync() { __syncwarp(); }
  __device__ static auto from(int member, auto own) { return __shfl_sync(kAllLanes, own, member); }
  __device__ static int sum(int own) { return count_lanes(own); }
  __device__ static auto sum(std::floating_point auto own) { return sum_lanes<kWarp>(own); }
  __device__ static float least(float own) { return -max_lanes<kWarp>(-own); }
  __device__ static bool all(bool own) { return __all_sync(kAllLanes, own); }
  __device__ static int sum_before(int own) { return count_through_lane(own) - own; }

  __device__ static Tally tally(bool own) {
    const unsigned votes = __ballot_sync(kAllLanes, own);
    return {votes_before(votes), __popc(votes)};
  }
};

// A part of a warp, for a kernel that names its kTeamLanes. Its teams may branch apart.
template <int kLanes>
struct SubwarpTeam {
  static constexpr int kSize = kLanes;

  __device__ static int rank() { return threadIdx.x % kLanes; }

  __device__ static auto sum(auto own) {
    return combined(own, [](auto a, auto b) { return a + b; });
  }

  __device__ static auto least(auto own) {
    return combined(own, [](auto a, auto b) { return fmin(a, b); });
  }

 private:
  __device__ static auto combined(auto own, auto combine) {
    const unsigned members = ((1U << kLanes) - 1) << (lane_id() - rank());
#pragma unroll
    for (int offset = kLanes / 2; offset > 0; offset /= 2) {
      own = combine(own, __shfl_xor_sync(members, own, offset));
    }
    return own;
  }
};

template <class Kernel>
struct TeamOf : WarpTeam {};

template <class Kernel>
  requires requires { Kernel::kTeamLanes; }
struct TeamOf<Kernel> : SubwarpTeam<Kernel::kTeamLanes> {};

template <class Kernel>
__global__ void __launch_bounds__(kItemThreads) run_teams(const Kernel kernel, int64_t count) {
  using Team = TeamOf<Kernel>;
  for (int64_t item = thread_in_grid() / Team::kSize; item < count;
       item += threads_in_grid() / Team::kSize) {
    kernel(item, Team{});
  }
}

// Every thread gets the block's total.
template <class Total>
__device__ Total reduce_block(Total own) {
  // Raw, since a Total has initialisers.
  __shared__ __align__(alignof(Total)) char storage[kReductionThreads * sizeof(Total)];
  Total* totals = reinterpret_cast<Total*>(storage);
  totals[threadIdx.x] = own;
  __syncthreads();
  for (unsigned half = kReductionThreads / 2; half > 0; half /= 2) {
    if (threadIdx.x < half) totals[threadIdx.x].add(totals[threadIdx.x + half]);
    __syncthreads();
  }
  return totals[0];
}

template <class Kernel>
__global__ void __launch_bounds__(kReductionThreads)
    reduce_items(Kernel kernel, int64_t count, typename Kernel::Total* parts) {
  typename Kernel::Total total;
  for (int64_t item = thread_in_grid(); item < count; item += threads_in_grid()) {
    total.add(kernel(item));
  }
  total = reduce_block(total);
  if (threadIdx.x == 0) parts[blockIdx.x] = total;
}

template <class Kernel>
__global__ void __launch_bounds__(kReductionThreads)
    reduce_parts(Kernel kernel, unsigned count, const typename Kernel::Total* parts) {
  typename Kernel::Total total;
  for (unsigned part = threadIdx.x; part < count; part += blockDim.x) total.add(parts[part]);
  total = reduce_block(total);
  if (threadIdx.x == 0) kernel.finish(total);
}

template <class Kernel>
void launch_for(const Kernel& kernel, int64_t count, Device device) {
  run_items<<<blocks_for(count, kItemThreads), kItemThreads, 0, device.stream>>>(kernel, count);
}

// Teams that pass over their `reread_bytes` many times are quicker if so few run at once that those
// stay in the L2 cache.
template <class Kernel>
void launch_teams(const Kernel& kernel, int64_t count, Device device) {
  unsigned blocks = blocks_for(count * TeamOf<Kernel>::kSize, kItemThreads);
  if constexpr (requires { kernel.reread_bytes(); }) {
    // For each multiprocessor: an H100's cache, and the blocks that keep it busy.
    constexpr int64_t kCachedBytes = 384 << 10;
    constexpr int64_t kLeastBlocks = 4;
    const int64_t cached =
        kCachedBytes / (kItemThreads / TeamOf<Kernel>::kSize) / kernel.reread_bytes();
    if (cached >= kLeastBlocks) blocks = std::min<int64_t>(blocks, cached * device.multiprocessors);
  }
  run_teams<<<blocks, kItemThreads, 0, device.stream>>>(kernel, count);
}

template <class Kernel>
void launch_reduction(const Kernel& kernel, int64_t count, typename Kernel::Total* parts,
                      Device device) {
  const unsigned blocks =
      std::min<unsigned>(blocks_for(count, kReductionThreads), kMaxReductionParts);
  reduce_items<<<blocks, kReductionThreads, 0, device.stream>>>(kernel, count, parts);
  reduce_parts<<<1, kReductionThreads, 0, device.stream>>>(kernel, blocks, parts);
}

}  // namespace torch_knn::cuda

#define TORCH_KNN_FOR(Kernel) \
  template void torch_knn::cuda::launch_for(const Kernel&, int64_t, torch_knn::cuda::Device)

#define TORCH_KNN_TEAMS(Kernel) \
  template void torch_knn::cuda::launch_teams(const Kernel&, int64_t, torch_knn::cuda::Device)

#define TORCH_KNN_REDUCTION(Kernel)                                                       \
  template void torch_knn::cuda::launch_reduction(const Kernel&, int64_t, Kernel::Total*, \
                                                  torch_knn::cuda::Device)

#define TORCH_KNN_FOR_DTYPES(instantiate, Kernel) \
  instantiate(Kernel<float>);                     \
  instantiate(Kernel<double>)
