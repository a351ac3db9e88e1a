// The scan for GPUs from sm_80 that lack wgmma. Eight warps of 32 queries share a ring of stages
// that fits the 99 KiB of shared memory on the smallest of them.

#include "kernels/cuda/core/ptx.cuh"
#include "kernels/cuda/exact/filter/epilogues.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = kBlockSlots;
constexpr int kStages = 4;
constexpr int kSliceSteps = 2;
constexpr int kSliceBytes = kSliceSteps * kStepBytes;
// A slice of a corpus tile, the same slice of the queries, and the tile's biases.
constexpr int kBiasOffset = (1 + kBlockTiles) * kSliceBytes;
constexpr int kStageBytes = kBiasOffset + kBiasBytes;

#if __CUDA_ARCH__ >= 800

constexpr int kRowBytes = 16;

__device__ __forceinline__ void copy(uint32_t destination, const void* source, int bytes) {
  for (int offset = threadIdx.x * 16; offset < bytes; offset += kThreads * 16) {
    ptx::copy_16_async(destination + offset, static_cast<const char*>(source) + offset);
  }
}

// Walks the slices of a task, ahead of the products.
template <Pass kPass>
struct Feeder {
  int turn;
  int step = 0;
  int stage = 0;

  __device__ __forceinline__ void feed(const Scan& scan, const ScanTask& task, uint32_t base) {
    if (turn < task.end) {
      const int tile = task.tile_at(turn);
      const uint32_t destination = base + stage * kStageBytes;
      const int offset = step * kStepBytes;
      const int bytes = min(scan.corpus.steps - step, kSliceSteps) * kStepBytes;
      copy(destination, task.corpus_tile(scan, tile) + offset, bytes);
#pragma unroll
      for (int which = 0; which < kBlockTiles; ++which) {
        copy(destination + (1 + which) * kSliceBytes, task.query_tile(scan, which) + offset, bytes);
      }
      step += kSliceSteps;
      if (step >= scan.corpus.steps) {
        copy(destination + kBiasOffset, task.biases<kPass>(scan, tile), kBiasBytes);
        step = 0;
        ++turn;
      }
      stage = (stage + 1) % kStages;
    }
    ptx::commit_copies();
  }
};

// One step of a warp's 32 queries against the 128 corpus rows.
__device__ __forceinline__ void multiply(Scores (&scores)[2], uint32_t queries, uint32_t corpus) {
  const int lane = lane_id();
  uint32_t a[2][4];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    ptx::load_matrices(a[half],
                       queries + (lane / 16 * kTileRows + half * 16 + lane % 16) * kRowBytes);
  }
#pragma unroll
  for (int j = 0; j < 16; j += 2) {
    uint32_t b[4];
    ptx::load_matrices(
        b, corpus + (lane / 8 % 2 * kTileRows + (j + lane / 16) * 8 + lane % 8) * kRowBytes);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      ptx::mma_16x8x16(scores[half] + j * 4, a[half], b[0], b[1]);
      ptx::mma_16x8x16(scores[half] + j * 4 + 4, a[half], b[2], b[3]);
    }
  }
}

template <Pass kPass, bool kGroups>
__global__ void __launch_bounds__(kThreads, 1) scan_mma(const Scan scan) {
  extern __shared__ __align__(128) char memory[];
  const uint32_t base = ptx::shared_address(memory);
  const ScanTask task(scan);
  const int first_query = threadIdx.x / kWarp * 32;
  const int query_offset =
      (1 + first_query / kTileRows) * kSliceBytes + first_query % kTileRows * kRowBytes;
  ScanEpilogue<kPass, kGroups> epilogues[2] = {{scan, task.block * kBlockSlots + first_query},
                                               {scan, task.block * kBlockSlots + first_query + 16}};
  Feeder<kPass> feeder{task.begin};
  for (int i = 0; i < kStages - 1; ++i) feeder.feed(scan, task, base);

  int stage = kStages - 1;
  for (int turn = task.begin; turn < task.end; ++turn) {
    Scores scores[2] = {};
    for (int step = 0; step < scan.corpus.steps; step += kSliceSteps) {
      // Past this barrier the next stage has arrived, and the previous one is free to refill.
      ptx::wait_for_copies<kStages - 2>();
      __syncthreads();
      feeder.feed(scan, task, base);
      stage = (stage + 1) % kStages;
#pragma unroll
      for (int i = 0; i < kSliceSteps; ++i) {
        const uint32_t corpus = base + stage * kStageBytes + i * kStepBytes;
        if (step + i < scan.corpus.steps) multiply(scores, corpus + query_offset, corpus);
      }
    }
    const auto* biases = reinterpret_cast<const float*>(memory + stage * kStageBytes + kBiasOffset);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      add_biases(scores[half], biases);
      epilogues[half].take(scores[half], scan, task, task.tile_at(turn));
    }
  }
#pragma unroll
  for (const auto& epilogue : epilogues) epilogue.finish(scan, task);
}

#else

template <Pass kPass, bool kGroups>
__global__ void __launch_bounds__(kWarp, 1) scan_mma(const Scan) {
  __trap();
}

#endif

}  // namespace

bool has_mma_scan(Device device) { return has_body<scan_mma<Pass::Collect, false>>(device); }

void launch_mma_scan(Pass pass, const Scan& scan, Device device) {
  visit_scan(pass, scan, [&](auto constant, auto groups) {
    launch_scan<scan_mma<constant.value, groups.value>, kThreads, kStages * kStageBytes>(scan,
                                                                                         device);
  });
}

}  // namespace torch_knn::cuda
