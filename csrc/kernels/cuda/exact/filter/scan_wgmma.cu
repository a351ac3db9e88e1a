// The Hopper scan. One thread feeds a ring of stages by bulk copies. Four warpgroups of 64 queries
// each drift apart by themselves, so the tensor cores work for some while others read their scores.

#include "kernels/cuda/core/ptx.cuh"
#include "kernels/cuda/exact/filter/epilogues.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kConsumerWarps = kBlockSlots / 16;
constexpr int kThreads = (kConsumerWarps + 1) * kWarp;
constexpr int kSharedBytes = 227 << 10;

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

constexpr int kMaxStages = 8;
constexpr int kBarrierBytes = 256;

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
        stage_bytes(kBiasBytes + slice_bytes * (kKeepsQueries ? 1 : 1 + kBlockTiles)),
        first_stage(kBarrierBytes + (kKeepsQueries ? kBlockTiles * steps * kStepBytes : 0)),
        stages(min(kMaxStages, (kSharedBytes - first_stage) / stage_bytes)) {}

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
    if (lane_id() == 0) ptx::arrive(drained(which));
  }

  // The biases are read by ordinary loads, which the next bulk copy could otherwise overtake.
  __device__ void release_with_biases() const {
    ptx::fence_proxy_async();
    release(stage);
  }
};

template <Pass kPass, bool kKeepsQueries>
__device__ void feed(const Scan& scan, const ScanTask& task, Ring<kKeepsQueries> ring) {
  const int steps = scan.corpus.steps;
  if constexpr (kKeepsQueries) {
    const int bytes = kBlockTiles * steps * kStepBytes;
    ptx::arrive_expecting(ring.queries_loaded(), bytes);
    ptx::copy_bulk(ring.kept_queries(), task.query_tile(scan, 0), bytes, ring.queries_loaded());
  }
  bool wrapped = false;
  for (int turn = task.begin; turn < task.end; ++turn) {
    const int tile = task.tile_at(turn);
    for (int step = 0; step < steps; step += ring.kSliceSteps) {
      const int offset = step * kStepBytes;
      const int bytes = min(steps - step, ring.kSliceSteps) * kStepBytes;
      const bool last = step + ring.kSliceSteps >= steps;
      const uint32_t filled = ring.filled(ring.stage);
      if (wrapped) ptx::wait_for_phase(ring.drained(ring.stage), ring.parity ^ 1);
      ptx::arrive_expecting(
          filled, bytes * (kKeepsQueries ? 1 : 1 + kBlockTiles) + (last ? kBiasBytes : 0));
      ptx::copy_bulk(ring.corpus_slice(), task.corpus_tile(scan, tile) + offset, bytes, filled);
      for (int which = 0; !kKeepsQueries && which < kBlockTiles; ++which) {
        ptx::copy_bulk(ring.query_slice(which), task.query_tile(scan, which) + offset, bytes,
                       filled);
      }
      if (last) {
        ptx::copy_bulk(ring.base + ring.bias_offset(), task.biases<kPass>(scan, tile), kBiasBytes,
                       filled);
      }
      ring.advance();
      wrapped |= ring.stage == 0;
    }
  }
}

template <int kSteps>
__device__ __forceinline__ void multiply(Scores& scores, uint32_t queries, uint32_t corpus,
                                         int accumulate) {
  constexpr int kRowBytes = 16;
  const uint64_t a = ptx::matrix_descriptor(queries, kTileRows * kRowBytes, 8 * kRowBytes);
  const uint64_t b = ptx::matrix_descriptor(corpus, kTileRows * kRowBytes, 8 * kRowBytes);
  ptx::begin_products();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int shift = step * (kStepBytes >> 4);
    ptx::wgmma_64x128x16(scores, a + shift, b + shift, step > 0 ? 1 : accumulate);
  }
  ptx::commit_products();
}

template <Pass kPass, bool kGroups, bool kKeepsQueries>
__device__ __forceinline__ void consume(const Scan& scan, const ScanTask& task,
                                        Ring<kKeepsQueries> ring, const char* memory, int warp) {
  constexpr int kSliceSteps = Ring<kKeepsQueries>::kSliceSteps;
  const int steps = scan.corpus.steps;
  const int query_tile = warp / 8;
  const int half_tile_offset = warp / 4 % 2 * 64 * 16;
  ScanEpilogue<kPass, kGroups> epilogue(scan, task.block * kBlockSlots + warp * 16);
  if (kKeepsQueries && task.begin < task.end) ptx::wait_for_phase(ring.queries_loaded(), 0);

  Scores scores = {};
  for (int turn = task.begin; turn < task.end; ++turn) {
    for (int step = 0, previous = 0;; previous = ring.stage, ring.advance()) {
      ptx::wait_for_phase(ring.filled(ring.stage), ring.parity);
      const uint32_t queries =
          half_tile_offset + (kKeepsQueries
                                  ? ring.kept_queries() + (query_tile * steps + step) * kStepBytes
                                  : ring.query_slice(query_tile));
      if (steps - step >= kSliceSteps) {
        multiply<kSliceSteps>(scores, queries, ring.corpus_slice(), step);
      } else {
#pragma unroll 1
        for (int i = 0; i < steps - step; ++i) {
          multiply<1>(scores, queries + i * kStepBytes, ring.corpus_slice() + i * kStepBytes,
                      step + i);
        }
      }
      if (step > 0) {
        ptx::wait_for_earlier_products();
        ring.release(previous);
      }
      step += kSliceSteps;
      if (step >= steps) break;
    }
    ptx::wait_for_products(scores);
    add_biases(scores, reinterpret_cast<const float*>(memory + ring.bias_offset()));
    ring.release_with_biases();
    ring.advance();
    epilogue.take(scores, scan, task, task.tile_at(turn));
  }
  epilogue.finish(scan, task);
}

template <Pass kPass, bool kGroups, bool kKeepsQueries>
__global__ void __launch_bounds__(kThreads, 1) scan_wgmma(const Scan scan) {
  extern __shared__ __align__(128) char memory[];
  const ScanTask task(scan);
  const Ring<kKeepsQueries> ring(memory, scan.corpus.steps);
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < ring.stages; ++stage) {
      ptx::init_barrier(ring.filled(stage), 1);
      ptx::init_barrier(ring.drained(stage), kConsumerWarps);
    }
    ptx::init_barrier(ring.queries_loaded(), 1);
    ptx::fence_proxy_async();
  }
  __syncthreads();
  // The shuffle tells the compiler that the value is the same across the warp.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  if (warp < kConsumerWarps) {
    consume<kPass, kGroups>(scan, task, ring, memory, warp);
  } else if (lane_id() == 0 && task.begin < task.end) {
    feed<kPass>(scan, task, ring);
  }
}

#else

template <Pass kPass, bool kGroups, bool kKeepsQueries>
__global__ void __launch_bounds__(kWarp, 1) scan_wgmma(const Scan) {
  __trap();
}

#endif

}  // namespace

bool has_wgmma_scan(Device device) {
  return has_body<scan_wgmma<Pass::Collect, false, true>>(device);
}

void launch_wgmma_scan(Pass pass, const Scan& scan, Device device) {
  visit_scan(pass, scan, [&](auto constant, auto groups) {
    if (wgmma_keeps_queries(scan.corpus.steps)) {
      launch_scan<scan_wgmma<constant.value, groups.value, true>, kThreads, kSharedBytes>(scan,
                                                                                          device);
    } else {
      launch_scan<scan_wgmma<constant.value, groups.value, false>, kThreads, kSharedBytes>(scan,
                                                                                           device);
    }
  });
}

}  // namespace torch_knn::cuda
