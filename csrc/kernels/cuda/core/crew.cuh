#pragma once

// The thread blocks that share some work, and a way for them to wait for one another.

#include "kernels/cuda/core/warp.cuh"

namespace torch_knn::cuda {

struct Crew {
  int block;
  int blocks;

  __device__ static Crew of_grid() {
    return {static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x)};
  }

  __device__ int64_t thread() const { return int64_t{block} * blockDim.x + threadIdx.x; }
  __device__ int64_t threads() const { return int64_t{blocks} * blockDim.x; }
  __device__ int64_t warp() const { return thread() / kWarp; }
  __device__ int64_t warps() const { return threads() / kWarp; }
};

// Only blocks that run at the same time can wait for one another. A cooperative launch waits until
// the whole grid fits, and so would hang behind a kernel that waits for our result, such as a
// receive of NCCL's. Here the crew is whichever blocks have started within a short time (Sorensen
// and others, 2016).
class ResidentCrew : public Crew {
 public:
  // The counts must start at zero.
  __device__ explicit ResidentCrew(CrewCounts* counts) : counts_(counts) {
    constexpr int kClosed = 1 << 30;
    constexpr int kMostPolls = 40;
    __shared__ Crew shared;
    if (threadIdx.x == 0) {
      const int place = atomicAdd(&counts->started, 1);
      if (place == 0) {
        for (int poll = 0; poll < kMostPolls && read(counts->started) < gridDim.x; ++poll) {
          __nanosleep(200);
        }
        atomicExch(&counts->members, atomicOr(&counts->started, kClosed));
      }
      while (read(counts->members) == 0) __nanosleep(50);
      shared = {place, read(counts->members)};
    }
    __syncthreads();
    static_cast<Crew&>(*this) = shared;
  }

  // Any other block must leave.
  __device__ bool has_this_block() const { return block < blocks; }

  // Afterwards, ordinary loads see what any member wrote before.
  __device__ void sync() {
    expected_ += blocks;
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();
      atomicAdd(&counts_->arrivals, 1);
      while (read(counts_->arrivals) < expected_) __nanosleep(20);
      __threadfence();
    }
    __syncthreads();
  }

 private:
  __device__ static int read(const volatile int& count) { return count; }

  CrewCounts* counts_;
  int expected_ = 0;
};

}  // namespace torch_knn::cuda
