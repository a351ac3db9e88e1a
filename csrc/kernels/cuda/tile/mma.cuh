#pragma once

// The back end for GPUs from sm_80. All warps fill a ring of stages together, by cp.async.

#include "kernels/cuda/core/crew.cuh"
#include "kernels/cuda/core/instruction_sets.cuh"
#include "kernels/cuda/tile/formats.cuh"

namespace torch_knn::cuda::mma {

template <class Format>
inline constexpr int kThreads = Format::kMmaWarps * kWarp;

// Walks the slices of a schedule, ahead of the products. A thread copies the same cells of each.
template <class Format, class Schedule>
class Feeder {
 public:
  using Work = typename Schedule::Work;

  __device__ Feeder(const Work& work, const Schedule& schedule) : turn_(schedule.begin) {
    if constexpr (!Schedule::kHasOneTurn) {
      queries_ = schedule.query_tile(work, 0);
      find_tile(work, schedule);
    }
  }

  // The first `bytes`, or kMostBytes if that is less.
  template <int kMostBytes>
  __device__ __forceinline__ static void copy(uint32_t destination, const char* source, int bytes) {
    __builtin_assume(threadIdx.x < kThreads<Format>);
#pragma unroll
    for (int first = 0; first < kMostBytes; first += kThreads<Format> * kCellBytes) {
      const int offset = first + threadIdx.x * kCellBytes;
      if (offset < kMostBytes && offset < bytes)
        ptx::cp_async_16(destination + offset, source + offset);
    }
  }

  __device__ __forceinline__ void feed(const Work& work, const Schedule& schedule,
                                       const MmaStages& stages, uint32_t destination) {
    constexpr int kSliceBytes = Format::kStages.slice_bytes;  // Unless the queries are kept.
    const int tile_bytes = schedule.steps(work) * kStepBytes;
    if (Schedule::kHasOneTurn ? offset_ < tile_bytes : turn_ < schedule.end) {
      const int bytes =
          Format::kHasWholeSlices ? kSliceBytes : min(stages.slice_bytes, tile_bytes - offset_);
      copy<kMaxMmaSliceSteps * kStepBytes>(
          destination, (Schedule::kHasOneTurn ? schedule.corpus_tile(work, 0) : tile_) + offset_,
          bytes);
      if constexpr (requires { &Schedule::query_patch; }) {
#pragma unroll
        for (int patch = 0; patch < kSliceBytes / kPatchBytes; ++patch) {
          copy<kPatchBytes>(destination + kSliceBytes + patch * kPatchBytes,
                            schedule.query_patch(offset_ / kSliceBytes, patch), kPatchBytes);
        }
      } else if (stages.kept_steps == 0) {
#pragma unroll
        for (int which = 0; which < stages.query_tiles; ++which) {
          const char* tile = Schedule::kHasOneTurn ? schedule.query_tile(work, which)
                                                   : queries_ + which * tile_bytes;
          copy<kSliceBytes>(destination + (1 + which) * kSliceBytes, tile + offset_, bytes);
        }
      }
      offset_ += stages.slice_bytes;
      if constexpr (!Schedule::kHasOneTurn) {
        if (offset_ >= tile_bytes) end_turn(work, schedule, destination + stages.bias_offset);
      }
    }
    ptx::cp_async_commit_group();
  }

 private:
  __device__ __forceinline__ void find_tile(const Work& work, const Schedule& schedule) {
    if (turn_ < schedule.end) tile_ = schedule.corpus_tile(work, schedule.tile_at(turn_));
  }

  __device__ __forceinline__ void end_turn(const Work& work, const Schedule& schedule,
                                           uint32_t biases) {
    if (threadIdx.x < kBiasBytes / kCellBytes) {
      copy<kBiasBytes>(
          biases, reinterpret_cast<const char*>(schedule.biases(work, schedule.tile_at(turn_))),
          kBiasBytes);
    }
    offset_ = 0;
    ++turn_;
    find_tile(work, schedule);
  }

  int turn_;
  int offset_ = 0;
  const char* tile_ = nullptr;
  const char* queries_ = nullptr;
};

template <class Format, class Schedule, class Epilogue>
__device__ __forceinline__ void run_task(const typename Schedule::Work& work,
                                         const Schedule& schedule) {
  using OwnFeeder = Feeder<Format, Schedule>;
  constexpr int kCount = Format::kStages.count;
  extern __shared__ __align__(128) char memory[];
  const int steps = schedule.steps(work);
  const MmaStages stages = Format::stages(steps);
  const uint32_t base = ptx::shared_address(memory);
  const uint32_t kept = base + kCount * stages.stage_bytes;
  // The shuffle tells the compiler that the value is the same across the warp.
  const int warp =
      Schedule::kHasOneTurn ? threadIdx.x / kWarp : __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  Epilogue epilogue(work, schedule, Format::first_query(warp));
  if (schedule.begin < schedule.end && stages.kept_steps > 0) {
    OwnFeeder::template copy<kMaxKeptSteps * Format::kStages.query_tiles * kStepBytes>(
        kept, schedule.query_tile(work, 0), stages.query_tiles * stages.query_bytes);
  }
  OwnFeeder feeder(work, schedule);
  for (int i = 0; i < kCount - 1; ++i)
    feeder.feed(work, schedule, stages, base + i * stages.stage_bytes);

  // The two halves of the warps take turns on the tensor cores. After a barrier, one half
  // multiplies first. The late half first refills the ring, and finishes the tile before.
  const bool is_late = Schedule::kHasOneTurn || warp >= Format::kMmaWarps / 2;
  int stage = kCount - 1;
  const auto refill = [&] {
    feeder.feed(work, schedule, stages, base + (stage + kCount - 1U) % kCount * stages.stage_bytes);
  };
  const auto advance = [&] {
    // Past this barrier the next stage has arrived, and the previous one is free to refill.
    ptx::cp_async_wait_group<kCount - 2>();
    if constexpr (requires { requires Format::kReadsByWgmma; }) ptx::fence_proxy_async();
    ptx::barrier_sync</*kBarrier=*/0, kThreads<Format>>();
    stage = (stage + 1U) % kCount;
    if (is_late) refill();
  };
  const bool defers = is_late && !Schedule::kHasOneTurn;
  if (defers && schedule.begin < schedule.end) advance();
  for (int turn = schedule.begin; turn < schedule.end; ++turn) {
    typename Format::Fragment sums = {};
    for (int step = 0; step < steps; step += stages.slice_steps) {
      if (step > 0 || !defers) advance();
      const uint32_t rows = base + stage * stages.stage_bytes;
      Format::mma(sums,
                  stages.kept_steps > 0 ? kept + step * kStepBytes : rows + stages.slice_bytes,
                  stages.query_bytes, rows, min(stages.slice_steps, steps - step));
      if (!is_late) refill();
    }
    if constexpr (Format::kStages.bias_bytes > 0) {
      epilogue.add_biases(sums, memory + stage * stages.stage_bytes + stages.bias_offset);
    }
    if (defers && turn + 1 < schedule.end) advance();
    epilogue.take(sums, work, schedule, schedule.tile_at(turn));
  }

  if constexpr (requires { &Epilogue::share; }) {
    // Slower warps may still read the last stage, but every warp has left the one after it.
    char* spare = memory + (stage + 1) % kCount * stages.stage_bytes;
    epilogue.share(spare);
    __syncthreads();
    epilogue.finish(work, schedule, spare);
  } else {
    epilogue.finish(work, schedule);
  }
}

// Each of a crew's blocks makes this call, with kThreads threads.
template <class Format, class Schedule, class Epilogue>
__device__ __forceinline__ void run(const typename Schedule::Work& work, Crew crew) {
  if constexpr (Schedule::kHasOneTurn) {
    run_task<Format, Schedule, Epilogue>(work, Schedule(work));
  } else {
    for (int task = crew.block; task < Schedule::count(work); task += crew.blocks) {
      run_task<Format, Schedule, Epilogue>(work, Schedule(work, task));
      __syncthreads();
    }
  }
}

template <class Format, class Schedule, class Epilogue>
__global__ void __launch_bounds__(kHasMma ? kThreads<Format> : kWarp, Format::kMmaBlocks)
    tile_gemm(const __grid_constant__ typename Schedule::Work work) {
#if __CUDA_ARCH__ >= 800
  run<Format, Schedule, Epilogue>(work, Crew::of_grid());
#else
  // Without the loop, every schedule and epilogue would be reported as unused.
#pragma nv_diag_suppress declared_but_not_referenced
  __trap();
#endif
}

}  // namespace torch_knn::cuda::mma
