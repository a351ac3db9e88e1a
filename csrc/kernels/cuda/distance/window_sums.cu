// A thread block multiplies the weights of 128 rows with 128 columns of some of the other side's.

#include "kernels/cuda/distance/window.h"
#include "kernels/cuda/tile/gemm.cuh"
#include "kernels/cuda/tile/split_formats.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kSliceBytes = kSplitFp16Stages.slice_bytes;

// A side that wants only the sums of its weights still takes one tile of columns.
__host__ __device__ int column_tiles(const Window& window, Side side) {
  return window.own(side).sums ? window.column_tiles() : 1;
}

__host__ __device__ int64_t task_count(const Window& window, Side side) {
  if (!window.own(side).weight_sums) return 0;
  return window.items.size * window.splits(side) * (window.own(side).taken.size / kTileRows) *
         column_tiles(window, side);
}

template <Side kSide>
struct SumTask {
  using Work = Window;

  static constexpr bool kHasOneTurn = true;
  static constexpr int begin = 0;
  static constexpr int end = 1;

  const char* patches;
  const char* slices;
  int patch_row_bytes;
  int slice_count;
  int column_tile;
  int first_row;  // Of `weight_sums`.

  // Tasks that read the same weights are neighbours.
  __device__ SumTask(const Window& window, int task) {
    const WindowSide& other = window.other(kSide);
    const int tiles = window.own(kSide).taken.size / kTileRows;
    const int columns = column_tiles(window, kSide);
    const int splits = window.splits(kSide);
    const int64_t item = task / columns / tiles / splits;
    const int all_slices = other.taken.size / kPatchRows;
    const int split = task / columns / tiles % splits;
    const int first_slice = int64_t{all_slices} * split / splits;
    const int first_patch = task / columns % tiles * (kTileRows / kPatchRows);
    slice_count = int64_t{all_slices} * (split + 1) / splits - first_slice;
    column_tile = task % columns;
    first_row = task / columns * kTileRows;
    patch_row_bytes = window.corpus.taken.size / kPatchRows * kPatchBytes;
    patches = window.weights + item * (window.query.taken.size / kPatchRows) * patch_row_bytes +
              offset_of(first_slice, first_patch);
    const int64_t first_slot =
        (item * window.column_tiles() + column_tile) * other.packed.size + other.taken.begin;
    slices = other.transposed + (first_slot / kPatchRows + first_slice) * kSliceBytes;
  }

  __device__ int steps(const Window&) const { return slice_count * (kSliceBytes / kStepBytes); }
  __device__ static int tile_at(int turn) { return turn; }
  __device__ const char* query_tile(const Window&, int /*which*/) const { return patches; }
  __device__ const char* corpus_tile(const Window&, int /*tile*/) const { return slices; }

  __device__ const char* query_patch(int slice, int patch) const {
    return patches + offset_of(slice, patch);
  }

 private:
  __device__ int offset_of(int slice, int patch) const {
    return kSide == Side::Query ? patch * patch_row_bytes + slice * kPatchBytes
                                : slice * patch_row_bytes + patch * kPatchBytes;
  }
};

template <Side kSide>
struct StoreSums {
  __device__ StoreSums(const Window&, const SumTask<kSide>&, int /*first_query*/) {}

  template <class Fragment>
  __device__ __forceinline__ void take(const Fragment& sums, const Window& window,
                                       const SumTask<kSide>& task, int /*tile*/) const {
    const WindowSide& own = window.own(kSide);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int64_t row = task.first_row + threadIdx.x / kWarp * 16 + lane_id() / 4 + 8 * r;
      if (task.column_tile == 0 && lane_id() % 4 == 0) own.weight_sums[row] = sums.weights[2 * r];
      if (!own.sums) continue;
      float* target =
          own.sums + row * window.padded_width() + task.column_tile * kTileRows + lane_id() % 4 * 2;
#pragma unroll
      for (int j = 0; j < 16; ++j) {
        *reinterpret_cast<float2*>(target + 8 * j) = {sums.products[4 * j + 2 * r],
                                                      sums.products[4 * j + 2 * r + 1]};
      }
    }
  }

  __device__ void finish(const Window&, const SumTask<kSide>&) const {}
};

template <Side kSide, bool kUsesWgmma>
__device__ __forceinline__ void run_sum_task(const Window& window, int task) {
  mma::run_task<SplitBf16<kSide == Side::Corpus, kUsesWgmma>, SumTask<kSide>, StoreSums<kSide>>(
      window, SumTask<kSide>(window, task));
}

constexpr int kThreads = mma::kThreads<SplitBf16<false, false>>;

template <bool kUsesWgmma>
inline constexpr bool kCanRun = kUsesWgmma ? kHasWgmma : kHasMma;

template <bool kUsesWgmma>
__global__ void __launch_bounds__(kCanRun<kUsesWgmma> ? kThreads : kWarp, 2)
    sum_weighted_rows(const __grid_constant__ Window window, int query_tasks) {
  if constexpr (!kCanRun<kUsesWgmma>) {
    __trap();
  } else if (blockIdx.x < query_tasks) {
    run_sum_task<Side::Query, kUsesWgmma>(window, blockIdx.x);
  } else {
    run_sum_task<Side::Corpus, kUsesWgmma>(window, blockIdx.x - query_tasks);
  }
}

}  // namespace

void launch_weighted_sums(const Window& window, bool uses_wgmma, Device device) {
  constexpr int kBytes = kSplitFp16Stages.shared_bytes;
  const int query_tasks = task_count(window, Side::Query);
  visit_either(uses_wgmma, [&](auto wgmma) {
    SharedMemoryKernel<sum_weighted_rows<wgmma.value>, kBytes>::launch(
        query_tasks + task_count(window, Side::Corpus), kThreads, kBytes, device, window,
        query_tasks);
  });
}

}  // namespace torch_knn::cuda
