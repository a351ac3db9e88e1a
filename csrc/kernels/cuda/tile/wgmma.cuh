#pragma once

// The back end for Hopper. One thread feeds a ring of stages by bulk copies. Four warpgroups of 64
// queries each drift apart by themselves, so the tensor cores work for some while others are in
// their epilogues.

#include "kernels/cuda/core/instruction_sets.cuh"
#include "kernels/cuda/tile/formats.cuh"

namespace torch_knn::cuda::wgmma {

inline constexpr int kQueryTiles = 2;
inline constexpr int kConsumerWarps = kQueryTiles * kTileRows / 16;
inline constexpr int kThreads = (kConsumerWarps + 4) * kWarp;
// All threads start with 96. The feeder's warpgroup gives the others what it can spare.
inline constexpr int kConsumerRegisters = 112;
inline constexpr int kFeederRegisters = 32;

inline constexpr int kMaxStages = 8;
inline constexpr int kBarrierBytes = 256;

// Shared memory holds the barriers, the queries if they are kept, and then the stages.
// A stage holds biases, a slice of a corpus tile, and otherwise the same slice of the queries.
template <bool kKeepsQueries>
struct Ring {
  static constexpr int kSliceSteps = kKeepsQueries ? 8 : 4;

  uint32_t base;
  int slice_bytes;
  int stage_bytes;
  int first_stage;
  int stages;
  int stage = 0;
  uint32_t parity = 0;
  uint32_t query_parity = 0;

  __device__ Ring(const void* memory, int steps)
      : base(ptx::shared_address(memory)),
        slice_bytes(min(steps, kSliceSteps) * kStepBytes),
        stage_bytes(kBiasBytes + slice_bytes * (kKeepsQueries ? 1 : 1 + kQueryTiles)),
        first_stage(kBarrierBytes + (kKeepsQueries ? kQueryTiles * steps * kStepBytes : 0)),
        stages(min(kMaxStages, (kWgmmaSharedBytes - first_stage) / stage_bytes)) {}

  __device__ uint32_t filled(int which) const { return base + 8 * which; }
  __device__ uint32_t drained(int which) const { return base + 8 * (kMaxStages + which); }
  __device__ uint32_t queries_filled() const { return base + 16 * kMaxStages; }
  __device__ uint32_t queries_drained() const { return queries_filled() + 8; }
  __device__ uint32_t kept_queries() const { return base + kBarrierBytes; }
  __device__ int bias_offset() const { return first_stage + stage * stage_bytes; }
  __device__ uint32_t corpus_slice() const { return base + bias_offset() + kBiasBytes; }
  __device__ uint32_t query_slice(int which) const {
    return corpus_slice() + (1 + which) * slice_bytes;
  }

  __device__ void advance() {
    if (++stage < stages) return;
    stage = 0;
    parity ^= 1;
  }

  // For memory that only finished products have read. Every thread arrives, since racecheck
  // reports a race if one lane arrives for its warp. That costs no measurable time.
  __device__ static void release(uint32_t barrier) { ptx::mbarrier_arrive(barrier); }

  // The biases are read by ordinary loads, which the next bulk copy could otherwise overtake.
  __device__ void release_with_biases() const {
    ptx::fence_proxy_async();
    release(drained(stage));
  }
};

// A new barrier lets a wait for the phase before its first one pass, so the first round of stages
// needs no code of its own.
template <class Schedule, bool kKeepsQueries>
__device__ __forceinline__ void feed(const typename Schedule::Work& work, const Schedule& schedule,
                                     Ring<kKeepsQueries>& ring) {
  if (schedule.begin == schedule.end) return;
  const int steps = Schedule::steps(work);
  if constexpr (kKeepsQueries) {
    const int bytes = kQueryTiles * steps * kStepBytes;
    ring.query_parity ^= 1;
    ptx::mbarrier_wait_parity(ring.queries_drained(), ring.query_parity);
    ptx::mbarrier_arrive_expect_tx(ring.queries_filled(), bytes);
    ptx::cp_async_bulk(ring.kept_queries(), schedule.query_tile(work, 0), bytes,
                       ring.queries_filled());
  }
  for (int turn = schedule.begin; turn < schedule.end; ++turn) {
    const int tile = schedule.tile_at(turn);
    for (int step = 0; step < steps; step += ring.kSliceSteps) {
      const int offset = step * kStepBytes;
      const int bytes = min(steps - step, ring.kSliceSteps) * kStepBytes;
      const bool last = step + ring.kSliceSteps >= steps;
      const uint32_t filled = ring.filled(ring.stage);
      ptx::mbarrier_wait_parity(ring.drained(ring.stage), ring.parity ^ 1);
      ptx::mbarrier_arrive_expect_tx(
          filled, bytes * (kKeepsQueries ? 1 : 1 + kQueryTiles) + (last ? kBiasBytes : 0));
      ptx::cp_async_bulk(ring.corpus_slice(), schedule.corpus_tile(work, tile) + offset, bytes,
                         filled);
      for (int which = 0; !kKeepsQueries && which < kQueryTiles; ++which) {
        ptx::cp_async_bulk(ring.query_slice(which), schedule.query_tile(work, which) + offset,
                           bytes, filled);
      }
      if (last) {
        ptx::cp_async_bulk(ring.base + ring.bias_offset(), schedule.biases(work, tile), kBiasBytes,
                           filled);
      }
      ring.advance();
    }
  }
}

template <class Format, int kSteps>
__device__ __forceinline__ void multiply(typename Format::Fragment& sums, uint32_t queries,
                                         uint32_t corpus, int accumulate) {
  const uint64_t a = ptx::matrix_descriptor(queries, kTileRows * kCellBytes, 8 * kCellBytes);
  const uint64_t b = ptx::matrix_descriptor(corpus, kTileRows * kCellBytes, 8 * kCellBytes);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int shift = step * (kStepBytes >> 4);
    Format::wgmma(sums, a + shift, b + shift, step > 0 ? 1 : accumulate);
  }
  ptx::wgmma_commit_group();
}

// For a warpgroup without queries. The feeder waits for it all the same.
template <bool kKeepsQueries>
__device__ __forceinline__ void pass_over(int64_t slices, Ring<kKeepsQueries>& ring) {
  if (kKeepsQueries && slices > 0) {
    ptx::mbarrier_wait_parity(ring.queries_filled(), ring.query_parity);
    ring.query_parity ^= 1;
    ring.release(ring.queries_drained());
  }
  for (; slices > 0; --slices, ring.advance()) {
    ptx::mbarrier_wait_parity(ring.filled(ring.stage), ring.parity);
    ring.release(ring.drained(ring.stage));
  }
}

template <class Format, class Schedule, class Epilogue, bool kKeepsQueries>
__device__ __forceinline__ void consume(const typename Schedule::Work& work,
                                        const Schedule& schedule, Ring<kKeepsQueries>& ring,
                                        const char* memory, int warp) {
  constexpr int kSliceSteps = Ring<kKeepsQueries>::kSliceSteps;
  const int steps = Schedule::steps(work);
  if (!schedule.has_any(warp / 4 * 64, 64)) {
    return pass_over((schedule.end - schedule.begin) * ceil_div(steps, kSliceSteps), ring);
  }
  const int query_tile = warp / 8;
  const int half_tile_offset = warp / 4 % 2 * 64 * kCellBytes;
  static_assert(!requires { &Epilogue::share; }, "no stage is ever spare here");
  Epilogue epilogue(work, schedule, warp * 16);
  const bool loads_queries = kKeepsQueries && schedule.begin < schedule.end;
  if (loads_queries) {
    ptx::mbarrier_wait_parity(ring.queries_filled(), ring.query_parity);
    ring.query_parity ^= 1;
  }

  typename Format::Fragment sums = {};
  for (int turn = schedule.begin; turn < schedule.end; ++turn) {
    for (int step = 0, previous = 0;; previous = ring.stage, ring.advance()) {
      ptx::mbarrier_wait_parity(ring.filled(ring.stage), ring.parity);
      const uint32_t queries =
          half_tile_offset + (kKeepsQueries
                                  ? ring.kept_queries() + (query_tile * steps + step) * kStepBytes
                                  : ring.query_slice(query_tile));
      if (steps - step >= kSliceSteps) {
        multiply<Format, kSliceSteps>(sums, queries, ring.corpus_slice(), step);
      } else if (kKeepsQueries && steps - step == kSliceSteps / 2) {
        multiply<Format, kSliceSteps / 2>(sums, queries, ring.corpus_slice(), step);
      } else {
#pragma unroll 1
        for (int i = 0; i < steps - step; ++i) {
          multiply<Format, 1>(sums, queries + i * kStepBytes, ring.corpus_slice() + i * kStepBytes,
                              step + i);
        }
      }
      if (step > 0) {
        ptx::wgmma_wait_group_1();
        ring.release(ring.drained(previous));
      }
      step += kSliceSteps;
      if (step >= steps) break;
    }
    ptx::wgmma_wait_group_0(sums);
    epilogue.add_biases(sums, memory + ring.bias_offset());
    ring.release_with_biases();
    ring.advance();
    epilogue.take(sums, work, schedule, schedule.tile_at(turn));
  }
  if (loads_queries) ring.release(ring.queries_drained());
  epilogue.finish(work, schedule);
}

template <class Format, class Schedule, class Epilogue, bool kKeepsQueries>
__global__ void __launch_bounds__(kHasWgmma ? kThreads : kWarp, 1)
    tile_gemm(const __grid_constant__ typename Schedule::Work work) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  extern __shared__ __align__(128) char memory[];
  static_assert(Format::kStages.query_tiles == kQueryTiles);
  // The shuffles tell the compiler that a value is the same across the warp.
  const int tasks = __shfl_sync(kAllLanes, Schedule::count(work), 0);
  if (blockIdx.x >= tasks) return;
  Ring<kKeepsQueries> ring(memory, Schedule::steps(work));
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < ring.stages; ++stage) {
      ptx::mbarrier_init(ring.filled(stage), 1);
      ptx::mbarrier_init(ring.drained(stage), kConsumerWarps * kWarp);
    }
    ptx::mbarrier_init(ring.queries_filled(), 1);
    ptx::mbarrier_init(ring.queries_drained(), kConsumerWarps * kWarp);
    ptx::fence_proxy_async();
  }
  __syncthreads();
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  if (warp < kConsumerWarps) {
    ptx::setmaxnreg_inc<kConsumerRegisters>();
    for (int task = blockIdx.x; task < tasks; task += gridDim.x) {
      consume<Format, Schedule, Epilogue>(work, Schedule(work, task), ring, memory, warp);
    }
  } else {
    ptx::setmaxnreg_dec<kFeederRegisters>();
    if (threadIdx.x != kConsumerWarps * kWarp) return;
    for (int task = blockIdx.x; task < tasks; task += gridDim.x) {
      feed(work, Schedule(work, task), ring);
    }
  }
#else
  __trap();
#endif
}

}  // namespace torch_knn::cuda::wgmma
