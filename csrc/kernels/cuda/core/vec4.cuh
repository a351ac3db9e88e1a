#pragma once

// Four consecutive columns of a row: the unit in which kernels read.

#include <cstdint>

#include "kernels/common/problem.h"
#include "kernels/cuda/core/launch.h"

namespace torch_knn::cuda {

template <class T>
struct alignas(16) Vec4 {
  T values[kVecSize];
};

// Whether every Vec4 is whole and can be moved by vector instructions.
template <class T>
__host__ __device__ bool is_aligned(const TypedRows<T>& view) {
  const uintptr_t bytes = view.value_bytes < 4 ? kVecSize * view.value_bytes : 16;
  return view.width % kVecSize == 0 && (reinterpret_cast<uintptr_t>(view.data) & (bytes - 1)) == 0;
}

template <class T>
__host__ __device__ bool is_aligned(const RowsView<T>& view) {
  return is_aligned(TypedRows<T>(view));
}

// Calls visitor(constant), which says whether either side of a Search or of Pairs is narrow.
template <template <class> class Work, class T, class Visitor>
void visit_narrowness(const Work<T>& work, Visitor&& visitor) {
  visit_either<std::is_same_v<T, float>>(
      work.query.stored != Stored::Working || work.corpus.stored != Stored::Working, visitor);
}

// `column` is within the row. Columns past its end read as zero.
template <class Value, class T = std::conditional_t<sizeof(Value) < sizeof(float), float, Value>>
__device__ __forceinline__ Vec4<T> load_vec4(const Value* __restrict__ row, int64_t column,
                                             int64_t width, bool aligned) {
  Vec4<T> vec;
  if (aligned) {
    using Bits = std::conditional_t<sizeof(Value) == 1, uint32_t,
                                    std::conditional_t<sizeof(Value) == 2, uint2, uint4>>;
    alignas(16) Value stored[kVecSize];
#pragma unroll
    for (int i = 0; i < sizeof(stored) / sizeof(Bits); ++i) {
      reinterpret_cast<Bits*>(stored)[i] = __ldg(reinterpret_cast<const Bits*>(row + column) + i);
    }
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) vec.values[i] = T(stored[i]);
  } else {
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      if constexpr (std::is_same_v<Value, T>) {
        vec.values[i] = column + i < width ? __ldg(row + column + i) : T(0);
      } else {
        vec.values[i] = column + i < width ? T(row[column + i]) : T(0);
      }
    }
  }
  return vec;
}

// The same columns of some rows of one stored type. They share one branch on it, so that their
// loads are in flight together.
template <int kRows, class T>
__device__ __forceinline__ void load_typed(const TypedRow<T>* rows, int64_t column, int64_t width,
                                           bool aligned, Vec4<T>* vecs) {
  rows[0].visit([&](const auto* first) {
    const auto load = [&](bool is_whole) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        vecs[r] = load_vec4(static_cast<decltype(first)>(rows[r].data), column, width, is_whole);
      }
    };
    aligned ? load(true) : load(false);
  });
}

template <class T>
__device__ __forceinline__ Vec4<T> load_vec4(TypedRow<T> row, int64_t column, int64_t width,
                                             bool aligned) {
  return row.visit([&](const auto* values) { return load_vec4(values, column, width, aligned); });
}

template <class T>
__device__ __forceinline__ Vec4<T> load_vec4(Row<T> row, int64_t column, int64_t width,
                                             bool aligned) {
  return load_vec4(row.values, column, width, aligned);
}

// Writes as many columns as there is `room` for. An aligned Vec4 is whole.
template <class T>
__device__ __forceinline__ void store_vec4(T* target, Vec4<T> vec, int64_t room, bool aligned) {
  if (aligned) {
    *reinterpret_cast<Vec4<T>*>(target) = vec;
    return;
  }
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) {
    if (i < room) target[i] = vec.values[i];
  }
}

}  // namespace torch_knn::cuda
