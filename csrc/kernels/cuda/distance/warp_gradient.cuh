#pragma once

// Gradients by differences, for pairs that a warp holds one to a lane.

#include "kernels/cuda/distance/measure.cuh"

namespace torch_knn::cuda {

// A lane always has the same columns of a gradient, so its additions need no barrier between them.
template <class T>
__device__ __forceinline__ void add_to_row(T* row, int64_t column, int64_t width, Vec4<T> vec) {
  const bool aligned = width % kVecSize == 0;
  if (aligned) {
    const Vec4<T> held = *reinterpret_cast<const Vec4<T>*>(row + column);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) vec.values[i] += held.values[i];
  } else {
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) vec.values[i] += column + i < width ? row[column + i] : 0;
  }
  store_vec4(row + column, vec, width - column, aligned);
}

// Adds to the gradients of `count` consecutive rows, from `first` on. Each lane gives one other
// row, and its pairs with those. A pair that takes no part has an upstream gradient of 0.
template <Term kTerm, int kOwn, class T>
__device__ __forceinline__ void add_pair_grads(Metric metric, const TypedRows<T>& own_rows,
                                               int64_t first, int count,
                                               const TypedRows<T>& other_rows, int64_t other,
                                               const PairGrad<T> (&grads)[kOwn], T* gradient) {
  constexpr int kAtOnce = kOwn == 1 ? 8 : 4;
  const int64_t width = own_rows.width;
  const bool aligned = is_aligned(own_rows) && is_aligned(other_rows);
  T weights[kOwn];
  T distances[kOwn];
  bool acts = false;
#pragma unroll
  for (int r = 0; r < kOwn; ++r) {
    const bool has_weight = grads[r].upstream != 0 && grads[r].acts(metric);
    weights[r] = has_weight ? grads[r].template weight<kTerm>(metric) : 0;
    distances[r] = has_weight ? grads[r].distance : 0;
    acts |= has_weight;
  }
  const unsigned acting = __ballot_sync(kAllLanes, acts);
  if (acting == 0) return;
  // A lane without a weight borrows a row that is finite.
  const int64_t borrowed = __shfl_sync(kAllLanes, other, __ffs(acting) - 1);
  const TypedRow<T> other_row = other_rows[acts ? other : borrowed];
  for (int64_t start = 0; start < width; start += kWarp * kVecSize) {
    const bool has_columns = start + lane_id() * kVecSize < width;
    const int64_t column = has_columns ? start + lane_id() * kVecSize : 0;
    TypedRow<T> rows[kOwn];
    Vec4<T> own[kOwn];
    Vec4<T> sums[kOwn] = {};
#pragma unroll
    for (int r = 0; r < kOwn; ++r) rows[r] = own_rows[first + min(r, count - 1)];
    load_typed<kOwn>(rows, column, width, aligned, own);
    for (int lane = (__ffs(acting) - 1) / kAtOnce * kAtOnce; lane <= 31 - __clz(acting);
         lane += kAtOnce) {
      TypedRow<T> theirs[kAtOnce];
      Vec4<T> x[kAtOnce];
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        theirs[j] = row_of_lane<kTerm, kWarp>(other_row, lane + j);
      }
      load_typed<kAtOnce>(theirs, column, width, aligned, x);
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
#pragma unroll
        for (int r = 0; r < kOwn; ++r) {
          const T weight = __shfl_sync(kAllLanes, weights[r], lane + j);
          PairGrad<T> grad = {1, 1, rows[r].inverse_norm, theirs[j].inverse_norm};
          if (kTerm == Term::UnitDifference) {
            grad.distance = __shfl_sync(kAllLanes, distances[r], lane + j);
          }
          if (kOwn > 1 && weight == 0) continue;
#pragma unroll
          for (int i = 0; i < kVecSize; ++i) {
            sums[r].values[i] = fma(
                weight, grad.template direction<kTerm>(metric, own[r].values[i], x[j].values[i]),
                sums[r].values[i]);
          }
        }
      }
    }
#pragma unroll
    for (int r = 0; r < kOwn; ++r) {
      if (r < count && has_columns) add_to_row(gradient + r * width, column, width, sums[r]);
    }
  }
}

}  // namespace torch_knn::cuda
