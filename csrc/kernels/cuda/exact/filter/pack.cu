#include "kernels/cuda/exact/filter/integer_packers.cuh"
#include "kernels/cuda/exact/filter/segments.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = 128;

// Left alone, int8 takes a few registers too many for five blocks. 0 sets no bound.
template <class Packer, class T>
constexpr int kLeastBlocks = 0;
template <int kLanes>
constexpr int kLeastBlocks<Int8Packer<kLanes>, float> = 5;

template <class Packer, class T>
__global__ void __launch_bounds__(kThreads, kLeastBlocks<Packer, T>)
    pack_corpus(const __grid_constant__ FilterWork<T> work, Span tiles) {
  if (work.pilot.has_failed() || work.scope.has_no_queries()) return;
  const int64_t end = min(packed_row_count(work.scope), (tiles.begin + tiles.size) * kTileRows);
#pragma unroll 1
  for (int64_t row = tiles.begin * kTileRows + thread_in_grid() / Packer::kLanes; row < end;
       row += threads_in_grid() / Packer::kLanes) {
    pack_corpus_row<Packer>(work, row);
  }
}

template <class Packer, class T>
__global__ void __launch_bounds__(kThreads) pack_queries(const __grid_constant__ FilterWork<T> work,
                                                         const __grid_constant__ SegmentPlan plan) {
  if (blockIdx.x < plan.scans)
    return plan_segments(plan, blockIdx.x, work.scope, work.chunk, work.corpus.steps);
  pack_slot<Packer>(work, (thread_in_grid() - plan.scans * kThreads) / Packer::kLanes);
}

// Calls visitor(packer) with a value of the type that suits the work.
template <class T, class Visitor>
void visit_packer(const FilterWork<T>& work, Visitor&& visitor) {
  if constexpr (std::is_same_v<T, float>) {
    if (work.search.metric.is_binary()) return visitor(BitPacker());
  }
  visit_row_lanes(work.search.query.width, [&](auto lanes) {
    work.corpus.packing == Packing::Int8 ? visitor(Int8Packer<lanes.value>())
                                         : visitor(Fp16Packer<lanes.value>());
  });
}

}  // namespace

template <class T>
void launch_pack_corpus(const FilterWork<T>& work, Span tiles, Device device) {
  // Where there may be nothing to do, even a block that leaves at once takes time.
  constexpr int64_t kMostIdleBlocks = 32;
  const int64_t most =
      work.scope.is_ragged() ? kMostIdleBlocks * device.multiprocessors : kLargest<int>;
  visit_packer(work, [&]<class Packer>(Packer) {
    const int64_t blocks = std::min(tiles.size * kTileRows * Packer::kLanes / kThreads, most);
    pack_corpus<Packer><<<blocks, kThreads, 0, device.stream>>>(work, tiles);
  });
}

template <class T>
void launch_pack_queries(const FilterWork<T>& work, const SegmentPlan& plan, Device device) {
  visit_packer(work, [&]<class Packer>(Packer) {
    const int64_t blocks = work.chunk.slot_count() * Packer::kLanes / kThreads;
    pack_queries<Packer><<<plan.scans + blocks, kThreads, 0, device.stream>>>(work, plan);
  });
}

TORCH_KNN_INSTANTIATE(launch_pack_corpus);
TORCH_KNN_INSTANTIATE(launch_pack_queries);

}  // namespace torch_knn::cuda
