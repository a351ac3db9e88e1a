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

inline constexpr int kTypicalExponent = -3;

// Few rows have a larger one, so few have to raise it.
__device__ inline float usual_most_bias(int64_t width) {
  return ldexpf(width / 2.0F, 2 * kTypicalExponent);
}

// Anywhere in the i-th of some equal runs. Equal steps would find only one class of rows that cycle
// through their classes.
template <int kCount>
__device__ int64_t sample_place(int64_t size, int i) {
  return (size * i + static_cast<int64_t>((mix_bits(i) >> 32) * size >> 32)) / kCount;
}

// A warp looks for a row that takes part, from `start` on. Returns -1 if there is none nearby.
__device__ inline int64_t find_row(const int64_t* list, Labels labels, Span rows, int64_t start) {
  constexpr int64_t kMaxProbes = 1024;
  const auto row_at = [&](int64_t place) {
    return list ? list[rows.begin + place] : rows.begin + place;
  };
  if (!labels.mask) return rows.size > 0 ? row_at(start) : -1;
  for (int64_t probe = 0; probe < min(rows.size, kMaxProbes); probe += kWarp) {
    const int64_t row = row_at((start + probe + lane_id()) % rows.size);
    const unsigned votes = __ballot_sync(kAllLanes, labels.takes_part(row));
    if (votes) return __shfl_sync(kAllLanes, row, __ffs(votes) - 1);
  }
  return -1;
}

// Of the values that are not NaN; 0 if there are none. A bitonic network sorts them in place.
template <class T>
__device__ __forceinline__ T median(T (&values)[kCentreSample]) {
  int count = 0;
#pragma unroll
  for (T& value : values) {
    count += !isnan(value);
    value = fmin(value, kInfinity<T>);
  }
#pragma unroll
  for (int size = 2; size <= kCentreSample; size *= 2) {
#pragma unroll
    for (int gap = kCentreSample / 2; gap > 0; gap /= 2) {
#pragma unroll
      for (int low = 0; low < kCentreSample; ++low) {
        const int high = low ^ (2 * gap == size ? size - 1 : gap);
        if (gap >= size || high < low) continue;
        const T least = fmin(values[low], values[high]);
        values[high] = fmax(values[low], values[high]);
        values[low] = least;
      }
    }
  }
  T middle = values[0];
#pragma unroll
  for (int i = 1; i <= kCentreSample / 2; ++i) middle = 2 * i <= count ? values[i] : middle;
  return count > 0 ? middle : 0;
}

// A typical row's largest value lands just below 2^kTypicalExponent, which leaves room for queries
// far outside. It lands lower if some rows lie far outside, as a second cluster does. A whole warp
// calls this.
template <class T>
__device__ float scale_for(const T (&extents)[kCentreSample]) {
  const T own = extents[lane_id() % kCentreSample];
  int count = 0;
  int below = 0;
  T largest = 0;
#pragma unroll
  for (const T extent : extents) {
    count += !isnan(extent);
    below += extent < own;
    largest = fmax(largest, extent);
  }
  const T typical = reduce_lanes<kCentreSample>(below <= count * 3 / 4 ? own : T(0),
                                                [](T a, T b) { return fmax(a, b); });
  const int exponent =
      typical > 0 ? kTypicalExponent - 1 - ilogb(typical) - (largest > 64 * typical ? 3 : 0) : 0;
  return ldexpf(1, max(kMinScaleExponent, min(kMaxScaleExponent, exponent)));
}

// One thread block writes the centre of some corpus rows, and returns their scale for fp16. `rows`
// are places in `list`, unless that is null.
template <class T>
__device__ float choose_centre(const Search<T>& search, const int64_t* list, Span rows,
                               int padded_width, T* centre) {
  __shared__ TypedRow<T> sample[kCentreSample];
  __shared__ T extents[kCentreSample];
  const int warps = blockDim.x / kWarp;
  const int64_t width = search.corpus.width;

  // Non-finite values become NaN, which every comparison passes over. So do all values of a row
  // that was not found: a branch would make each load wait for the one before.
  const auto value_at = []<class Value>(const Value* /*type*/, TypedRow<T> row, int64_t column) {
    const T value = T(static_cast<const Value*>(row.data)[column]) * row.inverse_norm;
    return isfinite(value) ? value : kNaN<T>;
  };
  const TypedRow<T> missing = {search.corpus.data, kNaN<T>, search.corpus.stored};

  for (int i = threadIdx.x / kWarp; i < kCentreSample; i += warps) {
    const int64_t found =
        find_row(list, search.corpus_labels, rows, sample_place<kCentreSample>(rows.size, i));
    if (lane_id() == 0) sample[i] = found < 0 ? missing : search.corpus[found];
  }
  __syncthreads();

  for (int column = threadIdx.x; column < padded_width; column += blockDim.x) {
    T values[kCentreSample] = {};
    if (column < width) {
      missing.visit([&](const auto* type) {
#pragma unroll
        for (int i = 0; i < kCentreSample; ++i) values[i] = value_at(type, sample[i], column);
      });
    }
    centre[column] = median(values);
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
  return scale_for(extents);
}

// One thread block writes the part's centre, and its parameters for fp16.
template <class T>
__device__ void choose_quant_params(const FilterWork<T>& work, int64_t part) {
  const PackedCorpus& corpus = work.corpus;
  const Span rows = work.scope.rows.span(part);
  const float scale = choose_centre(work.search, work.scope.row_list, rows, corpus.padded_width(),
                                    static_cast<T*>(corpus.centres) + part * corpus.padded_width());
  if (threadIdx.x == 0) {
    corpus.quant_params[part].scale = scale;
    corpus.quant_params[part].most_bias =
        work.scope.skips_tiles ? kInfinity<float> : usual_most_bias(work.search.corpus.width);
    corpus.quant_params[part].stride = golden_stride(rows.size);
  }
  __syncthreads();
}

}  // namespace torch_knn::cuda
