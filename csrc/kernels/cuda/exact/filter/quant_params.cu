// These affect only how much the filter discards, never the result. It comes from medians of a
// small sample, which a few huge rows cannot move.

#include "kernels/common/random.h"
#include "kernels/cuda/core/warp.cuh"
#include "kernels/cuda/exact/filter/steps.h"

namespace torch_knn::cuda {
namespace {

constexpr int kSample = 16;
constexpr int kThreads = kSample * kWarp;
constexpr int kMaxProbes = 1024;
// Within these, no packable pair overflows float32, and what underflows is below the bounds' slack.
constexpr int kMinScaleExponent = -30;
constexpr int kMaxScaleExponent = 40;

// A warp looks for a row that takes part, from `start` on. Returns -1 if there is none nearby.
__device__ int64_t find_row(const PackedCorpus& corpus, Labels labels, Span rows, int64_t start) {
  for (int64_t probe = 0; probe < min(rows.size, int64_t{kMaxProbes}); probe += kWarp) {
    const int64_t row = rows.begin + corpus.member((start + probe + lane_id()) % rows.size);
    const unsigned votes = __ballot_sync(kAllLanes, labels.takes_part(row));
    if (votes) return __shfl_sync(kAllLanes, row, __ffs(votes) - 1);
  }
  return -1;
}

// The value with the given share of the finite values below it; 0 if none is finite.
__device__ float quantile(const float (&values)[kSample], int quarters) {
  int finite = 0;
#pragma unroll
  for (const float value : values) finite += isfinite(value);
  float result = -kInfinity<float>;
#pragma unroll
  for (const float value : values) {
    int below = 0;
#pragma unroll
    for (const float other : values) below += other < value;
    if (below <= finite * quarters / 4) result = fmaxf(result, value);
  }
  return isfinite(result) ? result : 0;
}

__global__ void __launch_bounds__(kThreads)
    choose_quant_params(const __grid_constant__ FilterWork work) {
  const auto& [search, fallback, corpus, chunk] = work;
  if (thread_in_grid() == 0) *fallback.tile_count = 0;
  for (int64_t item = thread_in_grid(); item < search.items.output.count;
       item += threads_in_grid()) {
    fallback.item_sizes[item] = 0;
  }

  __shared__ TypedRow<float> sample[kSample];
  __shared__ float extents[kSample];
  const int warp = threadIdx.x / kWarp;
  const int64_t width = search.corpus.width;
  const Span rows = search.items.corpus.span(blockIdx.x);
  float* centre = corpus.centres + int64_t{blockIdx.x} * corpus.steps * kStepColumns;

  // Non-finite values become NaN, which every comparison passes over. So do all values of a row
  // that was not found: a branch would make each load wait for the one before.
  const auto value_at = []<class Value>(const Value* /*type*/, TypedRow<float> row,
                                        int64_t column) {
    const float value = float(static_cast<const Value*>(row.data)[column]) * row.inverse_norm;
    return isfinite(value) ? value : kNaN<float>;
  };

  const int64_t found = find_row(corpus, search.corpus_labels, rows, rows.size * warp / kSample);
  const TypedRow<float> own_row =
      found < 0 ? TypedRow<float>{search.corpus.data, kNaN<float>, search.corpus.stored}
                : search.corpus[found];
  if (lane_id() == 0) sample[warp] = own_row;
  __syncthreads();

  if (threadIdx.x == kThreads - 1)
    corpus.quant_params[blockIdx.x].stride = golden_stride(rows.size);
  for (int column = threadIdx.x; column < corpus.steps * kStepColumns; column += kThreads) {
    float values[kSample] = {};
    if (column < width) {
      own_row.visit([&](const auto* type) {
#pragma unroll
        for (int i = 0; i < kSample; ++i) values[i] = value_at(type, sample[i], column);
      });
    }
    centre[column] = quantile(values, 2);
  }
  __syncthreads();

  float extent = 0;
  own_row.visit([&](const auto* type) {
#pragma unroll 16
    for (int column = lane_id(); column < width; column += kWarp) {
      extent = fmaxf(extent, fabsf(value_at(type, own_row, column) - centre[column]));
    }
  });
  extent = max_lanes<kWarp>(extent);
  if (lane_id() == 0) extents[warp] = extent > 0 && isfinite(extent) ? extent : kNaN<float>;
  __syncthreads();

  // A typical row's largest value lands in [2, 4), the middle of fp16's range.
  if (threadIdx.x == 0) {
    const float typical = quantile(extents, 3);
    const int exponent = typical > 0 ? 1 - ilogbf(typical) : 0;
    corpus.quant_params[blockIdx.x].scale =
        ldexpf(1, max(kMinScaleExponent, min(kMaxScaleExponent, exponent)));
  }
}

}  // namespace

void launch_choose_quant_params(const FilterWork& work, Device device) {
  choose_quant_params<<<work.search.items.corpus.count, kThreads, 0, device.stream>>>(work);
}

}  // namespace torch_knn::cuda
