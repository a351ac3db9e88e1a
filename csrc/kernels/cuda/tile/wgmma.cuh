#pragma once

// The back end for Hopper. One thread feeds a ring of stages by bulk copies. Four warpgroups of 64
// queries each drift apart by themselves, so the tensor cores work for some while others are in
// their epilogues.

#include "kernels/cuda/core/instruction_sets.cuh"
#include "kernels/cuda/tile/formats.cuh"

namespace torch_knn::cuda::wgmma {

inline constexpr int kQueryTiles = 2;
inline constexpr int kConsumerWarps = kQueryTiles * kTileRows / 16;
inline constexpr int kThreads = (kConsumerWarps + 1) * kWarp;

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

  __device__ Ring(const void* memory, int steps)
      : base(ptx::shared_address(memory)),
        slice_bytes(min(steps, kSliceSteps) * kStepBytes),
        stage_bytes(kBiasBytes + slice_bytes * (kKeepsQueries ? 1 : 1 + kQueryTiles)),
        first_stage(kBarrierBytes + (kKeepsQueries ? kQueryTiles * steps * kStepBytes : 0)),
        stages(min(kMaxStages, (kWgmmaSharedBytes - first_stage) / stage_bytes)) {}

  __device__ uint32_t filled(int which) const { return base + 8 * which; }
  __device__ uint32_t drained(int which) const { return base + 8 * (kMaxStages + which); }
  __device__ uint32_t queries_loaded() const { return base + 16 * kMaxStages; }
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

  // For a stage that only finished products have read.
  __device__ void release(int which) const {
    __syncwarp();
    if (lane_id() == 0) ptx::mbarrier_arrive(drained(which));
  }

  // The biases are read by ordinary loads, which the next bulk copy could otherwise overtake.
  __device__ void release_with_biases() const {
    ptx::fence_proxy_async();
    release(stage);
  }
};

template <class Schedule, bool kKeepsQueries>
__device__ void feed(const typename Schedule::Work& work, const Schedule& schedule,
                     Ring<kKeepsQueries> ring) {
  const int steps = Schedule::steps(work);
  if constexpr (kKeepsQueries) {
    const int bytes = kQueryTiles * steps * kStepBytes;
    ptx::mbarrier_arrive_expect_tx(ring.queries_loaded(), bytes);
    ptx::cp_async_bulk(ring.kept_queries(), schedule.query_tile(work, 0), bytes,
                       ring.queries_loaded());
  }
  bool wrapped = false;
  for (int turn = schedule.begin; turn < schedule.end; ++turn) {
    const int tile = schedule.tile_at(turn);
    for (int step = 0; step < steps; step += ring.kSliceSteps) {
      const int offset = step * kStepBytes;
      const int bytes = min(steps - step, ring.kSliceSteps) * kStepBytes;
      const bool last = step + ring.kSliceSteps >= steps;
      const uint32_t filled = ring.filled(ring.stage);
      if (wrapped) ptx::mbarrier_wait_parity(ring.drained(ring.stage), ring.parity ^ 1);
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
      wrapped |= ring.stage == 0;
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

template <class Format, class Schedule, class Epilogue, bool kKeepsQueries>
__device__ __forceinline__ void consume(const typename Schedule::Work& work,
                                        const Schedule& schedule, Ring<kKeepsQueries> ring,
                                        const char* memory, int warp) {
  constexpr int kSliceSteps = Ring<kKeepsQueries>::kSliceSteps;
  const int steps = Schedule::steps(work);
  const int query_tile = warp / 8;
  const int half_tile_offset = warp / 4 % 2 * 64 * kCellBytes;
  static_assert(!requires { &Epilogue::share; }, "no stage is ever spare here");
  Epilogue epilogue(work, schedule, warp * 16);
  ptx::barrier_sync</*kBarrier=*/1, kConsumerWarps * kWarp>();
  if (kKeepsQueries && schedule.begin < schedule.end)
    ptx::mbarrier_wait_parity(ring.queries_loaded(), 0);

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
      } else {
#pragma unroll 1
        for (int i = 0; i < steps - step; ++i) {
          multiply<Format, 1>(sums, queries + i * kStepBytes, ring.corpus_slice() + i * kStepBytes,
                              step + i);
        }
      }
      if (step > 0) {
        ptx::wgmma_wait_group_1();
        ring.release(previous);
      }
      step += kSliceSteps;
      if (step >= steps) break;
    }
    ptx::wgmma_wait_group_0(sums);
    Format::add_biases(sums, reinterpret_cast<const float*>(memory + ring.bias_offset()));
    ring.release_with_biases();
    ring.advance();
    epilogue.take(sums, work, schedule, schedule.tile_at(turn));
  }
  epilogue.finish(work, schedule);
}

template <class Format, class Schedule, class Epilogue, bool kKeepsQueries>
__global__ void __launch_bounds__(kHasWgmma ? kThreads : kWarp, 1)
    tile_gemm(const __grid_constant__ typename Schedule::Work work) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  extern __shared__ __align__(128) char memory[];
  static_assert(Format::kStages.query_tiles == kQueryTiles);
  const Schedule schedule(work);
  const Ring<kKeepsQueries> ring(memory, Schedule::steps(work));
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < ring.stages; ++stage) {
      ptx::mbarrier_init(ring.filled(stage), 1);
      ptx::mbarrier_init(ring.drained(stage), kConsumerWarps);
    }
    ptx::mbarrier_init(ring.queries_loaded(), 1);
    ptx::fence_proxy_async();
  }
  __syncthreads();
  // The shuffle tells the compiler that the value is the same across the warp.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  if (warp < kConsumerWarps) {
    consume<Format, Schedule, Epilogue>(work, schedule, ring, memory, warp);
  } else if (lane_id() == 0 && schedule.begin < schedule.end) {
    feed(work, schedule, ring);
  }
#else
  __trap();
#endif
}

}  // namespace torch_knn::cuda::wgmma
