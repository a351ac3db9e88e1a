#pragma once

// A part's centre and scale affect only how much the filter discards, never the result. They come
// from medians of a small sample, which a few huge rows cannot move.

#include "kernels/common/random.h"
#include "kernels/cuda/core/warp.cuh"
#include "kernels/cuda/exact/filter/steps.h"

namespace torch_knn::cuda {

inline constexpr int kCentreSample = 16;
// Within these, no packable pair overflows float32, and what underflows is below the bounds' slack.
inline constexpr int kMinScaleExponent = -30;
inline constexpr int kMaxScaleExponent = 40;

// Anywhere in the i-th of some equal runs. Equal steps would find only one class of rows that cycle
// through their classes.
template <int kCount>
__device__ int64_t sample_place(int64_t size, int i) {
  return (size * i + static_cast<int64_t>((mix_bits(i) >> 32) * size >> 32)) / kCount;
}

// A warp looks for a row that takes part, from `start` on. Returns -1 if there is none nearby.
__device__ inline int64_t find_row(const Scope& scope, Labels labels, Span rows, int64_t start) {
  constexpr int64_t kMaxProbes = 1024;
  for (int64_t probe = 0; probe < min(rows.size, kMaxProbes); probe += kWarp) {
    const int64_t row = scope.row_at(rows.begin + (start + probe + lane_id()) % rows.size);
    const unsigned votes = __ballot_sync(kAllLanes, labels.takes_part(row));
    if (votes) return __shfl_sync(kAllLanes, row, __ffs(votes) - 1);
  }
  return -1;
}

// The value with the given share of the finite values below it; 0 if none is finite.
template <class T>
__device__ T quantile(const T (&values)[kCentreSample], int quarters) {
  int finite = 0;
#pragma unroll
  for (const T value : values) finite += isfinite(value);
  T result = -kInfinity<T>;
#pragma unroll
  for (const T value : values) {
    int below = 0;
#pragma unroll
    for (const T other : values) below += other < value;
    if (below <= finite * quarters / 4) result = fmax(result, value);
  }
  return isfinite(result) ? result : 0;
}

// One thread block writes the part's centre, and its parameters for fp16.
template <class T>
__device__ void choose_quant_params(const FilterWork<T>& work, int64_t part) {
  const auto& [search, fallback, retry, pilot, scope, corpus, chunk] = work;
  __shared__ TypedRow<T> sample[kCentreSample];
  __shared__ T extents[kCentreSample];
  const int warps = blockDim.x / kWarp;
  const int64_t width = search.corpus.width;
  const Span rows = scope.rows.span(part);
  T* centre = static_cast<T*>(corpus.centres) + part * corpus.padded_width();

  // Non-finite values become NaN, which every comparison passes over. So do all values of a row
  // that was not found: a branch would make each load wait for the one before.
  const auto value_at = []<class Value>(const Value* /*type*/, TypedRow<T> row, int64_t column) {
    const T value = T(static_cast<const Value*>(row.data)[column]) * row.inverse_norm;
    return isfinite(value) ? value : kNaN<T>;
  };
  const TypedRow<T> missing = {search.corpus.data, kNaN<T>, search.corpus.stored};

  for (int i = threadIdx.x / kWarp; i < kCentreSample; i += warps) {
    const int64_t found =
        find_row(scope, search.corpus_labels, rows, sample_place<kCentreSample>(rows.size, i));
    if (lane_id() == 0) sample[i] = found < 0 ? missing : search.corpus[found];
  }
  __syncthreads();

  if (threadIdx.x == blockDim.x - 1) corpus.quant_params[part].stride = golden_stride(rows.size);
  for (int column = threadIdx.x; column < corpus.padded_width(); column += blockDim.x) {
    T values[kCentreSample] = {};
    if (column < width) {
      missing.visit([&](const auto* type) {
#pragma unroll
        for (int i = 0; i < kCentreSample; ++i) values[i] = value_at(type, sample[i], column);
      });
    }
    centre[column] = quantile(values, 2);
  }
  __syncthreads();

  for (int i = threadIdx.x / kWarp; i < kCentreSample; i += warps) {
    T extent = 0;
    const TypedRow<T> row = sample[i];
    row.visit([&](const auto* type) {
#pragma unroll 16
      for (int column = lane_id(); column < width; column += kWarp) {
        extent = fmax(extent, fabs(value_at(type, row, column) - centre[column]));
      }
    });
    extent = reduce_lanes<kWarp>(extent, [](T a, T b) { return fmax(a, b); });
    if (lane_id() == 0) extents[i] = extent > 0 && isfinite(extent) ? extent : kNaN<T>;
  }
  __syncthreads();

  // A typical row's largest value lands in [2, 4), the middle of fp16's range. It lands lower if
  // some rows lie far outside, as a second cluster does.
  if (threadIdx.x == 0) {
    const T typical = quantile(extents, 3);
    T largest = 0;
#pragma unroll
    for (const T extent : extents) largest = fmax(largest, extent);
    const int exponent = typical > 0 ? 1 - ilogb(typical) - (largest > 64 * typical ? 8 : 0) : 0;
    corpus.quant_params[part].scale =
        ldexpf(1, max(kMinScaleExponent, min(kMaxScaleExponent, exponent)));
  }
  __syncthreads();
}

}  // namespace torch_knn::cuda
