#pragma once

// The back end for GPUs from sm_80. Eight warps fill a ring of stages together, by cp.async.

#include <utility>

#include "kernels/cuda/core/instruction_sets.cuh"
#include "kernels/cuda/tile/formats.cuh"

namespace torch_knn::cuda::mma {

inline constexpr int kThreads = 8 * kWarp;

// The first `bytes`, or kMostBytes if that is less.
template <int kMostBytes>
__device__ __forceinline__ void copy(uint32_t destination, const void* source, int bytes) {
  __builtin_assume(threadIdx.x < kThreads);
#pragma unroll
  for (int first = 0; first < kMostBytes; first += kThreads * kCellBytes) {
    const int offset = first + threadIdx.x * kCellBytes;
    if (offset < kMostBytes && offset < bytes) {
      ptx::cp_async_16(destination + offset, static_cast<const char*>(source) + offset);
    }
  }
}

// Walks the slices of a schedule, ahead of the products.
template <class Format>
struct Feeder {
  int turn;
  int step = 0;

  template <class Work, class Schedule>
  __device__ __forceinline__ void feed(const Work& work, const Schedule& schedule,
                                       uint32_t destination) {
    constexpr MmaStages kStages = Format::kStages;
    static_assert(!Schedule::kHasOneTurn || kStages.bias_bytes == 0, "biases come with turns");
    if (Schedule::kHasOneTurn ? step < Schedule::steps(work) : turn < schedule.end) {
      const int tile = schedule.tile_at(turn);
      const int offset = step * kStepBytes;
      const int bytes = Format::kHasWholeSlices ? kStages.slice_bytes
                                                : Schedule::steps(work) * kStepBytes - offset;
      copy<kStages.slice_bytes>(destination, schedule.corpus_tile(work, tile) + offset, bytes);
#pragma unroll
      for (int which = 0; which < kStages.query_tiles; ++which) {
        copy<kStages.slice_bytes>(destination + (1 + which) * kStages.slice_bytes,
                                  schedule.query_tile(work, which) + offset, bytes);
      }
      step += kStages.slice_steps;
      if (!Schedule::kHasOneTurn && step >= Schedule::steps(work)) {
        if constexpr (kStages.bias_bytes > 0) {
          copy<kBiasBytes>(destination + kStages.bias_offset, schedule.biases(work, tile),
                           kBiasBytes);
        }
        step = 0;
        ++turn;
      }
    }
    ptx::cp_async_commit_group();
  }
};

template <class Format, class Schedule, class Epilogue, int... kFragment>
__device__ __forceinline__ void run(const typename Schedule::Work& work,
                                    std::integer_sequence<int, kFragment...>) {
  constexpr MmaStages kStages = Format::kStages;
  extern __shared__ __align__(128) char stages[];
  const uint32_t base = ptx::shared_address(stages);
  const Schedule schedule(work);
  Epilogue epilogues[] = {
      Epilogue(work, schedule, Format::first_query(threadIdx.x / kWarp, kFragment))...};
  Feeder<Format> feeder{schedule.begin};
  for (int i = 0; i < kStages.count - 1; ++i) {
    feeder.feed(work, schedule, base + i * kStages.stage_bytes);
  }

  int stage = kStages.count - 1;
  for (int turn = schedule.begin; turn < schedule.end; ++turn) {
    typename Format::Fragment sums[Format::kMmaFragments] = {};
    for (int step = 0; step < Schedule::steps(work); step += kStages.slice_steps) {
      // Past this barrier the next stage has arrived, and the previous one is free to refill.
      ptx::cp_async_wait_group<kStages.count - 2>();
      __syncthreads();
      feeder.feed(work, schedule, base + stage * kStages.stage_bytes);
      stage = (stage + 1) % kStages.count;
      const uint32_t rows = base + stage * kStages.stage_bytes;
      Format::mma(sums, rows + kStages.slice_bytes, rows, Schedule::steps(work) - step);
    }
#pragma unroll
    for (int i = 0; i < Format::kMmaFragments; ++i) {
      if constexpr (kStages.bias_bytes > 0) {
        Format::add_biases(sums[i],
                           reinterpret_cast<const float*>(stages + stage * kStages.stage_bytes +
                                                          kStages.bias_offset));
      }
      epilogues[i].take(sums[i], work, schedule, schedule.tile_at(turn));
    }
  }

  if constexpr (requires { &Epilogue::share; }) {
    // Slower warps may still read the last stage, but every warp has left the one after it.
    char* spare = stages + (stage + 1) % kStages.count * kStages.stage_bytes;
    (epilogues[kFragment].share(spare), ...);
    __syncthreads();
    (epilogues[kFragment].finish(work, schedule, spare), ...);
  } else {
    (epilogues[kFragment].finish(work, schedule), ...);
  }
}

template <class Format, class Schedule, class Epilogue>
__global__ void __launch_bounds__(kHasMma ? kThreads : kWarp, Format::kMmaBlocks)
    tile_gemm(const __grid_constant__ typename Schedule::Work work) {
#if __CUDA_ARCH__ >= 800
  run<Format, Schedule, Epilogue>(work, std::make_integer_sequence<int, Format::kMmaFragments>());
#else
  // Without the loop, every schedule and epilogue would be reported as unused.
#pragma nv_diag_suppress declared_but_not_referenced
  __trap();
#endif
}

}  // namespace torch_knn::cuda::mma
