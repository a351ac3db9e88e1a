#pragma once

// The one distance function on CUDA. A team of lanes shares a pair: each sums every kLanes-th Vec4
// of a block of columns, and a fixed tree joins them. The order depends on the width alone, so a
// pair has the same bits in a tile of any shape. Whole warps must call these functions together.

#include <type_traits>

#include "kernels/common/metric.h"
#include "kernels/cuda/core/ptx.cuh"
#include "kernels/cuda/core/vec4.cuh"
#include "kernels/cuda/core/warp.cuh"

namespace torch_knn::cuda {

inline constexpr int64_t kMaxOneLaneWidth = 16;
inline constexpr int kTeamLanes = 8;

template <class Visitor>
void visit_lanes(int64_t width, Visitor&& visitor) {
  visit_either<1, kTeamLanes>(width <= kMaxOneLaneWidth, visitor);
}

// Calls visitor(term, lanes) with the constants that select a kernel.
template <class T, class Visitor>
void visit_measure(Metric metric, int64_t width, Visitor&& visitor) {
  visit_term<T>(metric,
                [&](auto term) { visit_lanes(width, [&](auto lanes) { visitor(term, lanes); }); });
}

// The same, for a metric that a product can stand in for.
template <class Visitor>
void visit_product_measure(Metric metric, int64_t width, Visitor&& visitor) {
  visit_product_term(
      metric, [&](auto term) { visit_lanes(width, [&](auto lanes) { visitor(term, lanes); }); });
}

// Gives each team one index at a time. A warp stays whole: spare teams repeat the last index.
template <int kLanes, class Body>
__device__ void for_each_team(int64_t count, Body body) {
  for (int64_t thread = thread_in_grid(); (thread - lane_id()) / kLanes < count;
       thread += threads_in_grid()) {
    const int64_t index = thread / kLanes;
    body(index < count ? index : count - 1, index < count && thread % kLanes == 0);
  }
}

namespace detail {

// Rows of the working type get loops of their own, with no branch in them.
enum class Reading : uint8_t { Aligned, Unaligned, Typed };

// A corpus row may also be of any other type that has load_vec4 and an inverse_norm.
template <class AnyRow>
inline constexpr bool kIsTyped = requires(AnyRow row) { row.stored; };

template <Term kTerm, Reading kReading, int kRows, class T, class AnyRow>
__device__ __forceinline__ void load_operands(const AnyRow* rows, int64_t column, int64_t width,
                                              bool aligned, Vec4<T>* vecs) {
  if constexpr (kReading == Reading::Typed) load_typed<kRows>(rows, column, width, aligned, vecs);
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if constexpr (!kIsTyped<AnyRow>) {
      vecs[r] = load_vec4(rows[r], column, width, kReading == Reading::Aligned);
    } else if constexpr (kReading != Reading::Typed) {
      vecs[r] = load_vec4(rows[r].values(), column, width, kReading == Reading::Aligned);
    }
    if constexpr (kTerm == Term::UnitDifference) {
#pragma unroll
      for (T& value : vecs[r].values) value *= rows[r].inverse_norm;
    }
  }
}

// A tile has no registers left to load ahead into. Each lane of a team sees to one row of each
// side.
template <int kQueries, int kRows, class T>
__device__ __forceinline__ void prefetch_tile(const TypedRow<T>* queries,
                                              const TypedRow<T> (&rows)[kRows], int64_t column) {
  const T* own = rows[0].values();
#pragma unroll
  for (int r = 1; r < kRows; ++r) {
    if (threadIdx.x % kRows == r) own = rows[r].values();
  }
  ptx::prefetch_l1(own + column);
  ptx::prefetch_l1(queries[threadIdx.x % kQueries].values() + column);
}

template <Term kTerm, int kLanes, Reading kReading, bool kPrefetches, int kQueries, int kRows,
          class T, class AnyQuery, class AnyRow>
__device__ __forceinline__ void sum_block(const AnyQuery* queries, const AnyRow (&rows)[kRows],
                                          int64_t begin, int64_t width, bool aligned,
                                          T (&sums)[kQueries][kRows]) {
  constexpr int kUnroll = kRows == 1 && kLanes > 1 && kReading != Reading::Typed ? 4 : 1;
  const int size = static_cast<int>(width - begin < kSumBlock ? width - begin : kSumBlock);
#pragma unroll kUnroll
  for (int offset = threadIdx.x % kLanes * kVecSize; offset < size; offset += kLanes * kVecSize) {
    if constexpr (kPrefetches && kRows > 1) {
      const int64_t next = begin + offset + kLanes * kVecSize;
      if (next < width) prefetch_tile<kQueries>(queries, rows, next);
    }
    Vec4<T> x[kRows];
    load_operands<kTerm, kReading, kRows>(rows, begin + offset, width, aligned, x);
    // A branch on the stored type would make each query wait for its own load.
    constexpr int kAtOnce = kReading == Reading::Typed ? kQueries : 1;
    Vec4<T> own[kAtOnce];
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      if (q % kAtOnce == 0) {
        load_operands<kTerm, kReading, kAtOnce>(queries + q, begin + offset, width, aligned, own);
      }
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) {
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          sums[q][r] = add_term<kTerm>(sums[q][r], own[q % kAtOnce].values[i], x[r].values[i]);
        }
      }
    }
  }
}

// The tree of sum_lanes, for kRows sums at once: lane r of the team ends with the total of row r.
template <Term kTerm, int kLanes, int kRows, class T>
__device__ __forceinline__ T join_lanes(T (&sums)[kRows]) {
  if constexpr (kRows == 1) {
    return reduce_lanes<kLanes>(sums[0], [](T a, T b) { return join_terms<kTerm>(a, b); });
  } else {
    constexpr int kHalf = kRows / 2;
    const bool upper = (threadIdx.x & kHalf) != 0;
    T kept[kHalf];
#pragma unroll
    for (int r = 0; r < kHalf; ++r) {
      const T given = upper ? sums[r] : sums[r + kHalf];
      kept[r] = join_terms<kTerm>(upper ? sums[r + kHalf] : sums[r],
                                  __shfl_xor_sync(kAllLanes, given, kHalf));
    }
    return join_lanes<kTerm, kHalf>(kept);
  }
}

template <Term kTerm, int kLanes, bool kPrefetches, int kQueries, int kRows, class T,
          class AnyQuery, class AnyRow>
__device__ __forceinline__ void sum_terms(const AnyQuery* queries, const AnyRow (&rows)[kRows],
                                          int64_t width, bool aligned, T (&results)[kQueries]) {
  static_assert((kRows == 1 || kRows == kLanes) && kIsTyped<AnyQuery> == kIsTyped<AnyRow>);
  // One lane means one block, which needs no double.
  using Total = std::conditional_t<kLanes == 1 || kTerm == Term::Largest, T, double>;
  Total totals[kQueries] = {};
  for (int64_t begin = 0; begin < width; begin += kSumBlock) {
    T sums[kQueries][kRows] = {};
    bool is_narrow = false;
    if constexpr (kIsTyped<AnyRow> && std::is_same_v<T, float> && kTerm != Term::Bits) {
      is_narrow = queries[0].is_narrow() || rows[0].is_narrow();
      if (is_narrow)
        sum_block<kTerm, kLanes, Reading::Typed, false>(queries, rows, begin, width, aligned, sums);
    }
    if (!is_narrow && aligned) {
      sum_block<kTerm, kLanes, Reading::Aligned, kPrefetches>(queries, rows, begin, width, true,
                                                              sums);
    } else if (!is_narrow) {
      sum_block<kTerm, kLanes, Reading::Unaligned, kPrefetches>(queries, rows, begin, width, false,
                                                                sums);
    }
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      totals[q] = join_terms<kTerm, Total>(totals[q], join_lanes<kTerm, kLanes>(sums[q]));
    }
  }
#pragma unroll
  for (int q = 0; q < kQueries; ++q) results[q] = static_cast<T>(totals[q]);
}

}  // namespace detail

// Every lane of a team passes the same pair.
template <Term kTerm, int kLanes, class AnyQuery, class AnyRow>
__device__ __forceinline__ auto sum_of_pair(AnyQuery query, AnyRow row, int64_t width,
                                            bool aligned) {
  const AnyRow rows[1] = {row};
  decltype(query.inverse_norm) sums[1];
  detail::sum_terms<kTerm, kLanes, false>(&query, rows, width, aligned, sums);
  return sums[0];
}

// The row that a lane of this team holds. All their rows are of one stored type.
template <Term kTerm, int kLanes, class AnyRow>
__device__ __forceinline__ AnyRow row_of_lane(AnyRow own, int lane) {
  const auto take = [&](auto field) { return __shfl_sync(kAllLanes, field, lane, kLanes); };
  const auto move = [&]<class Pointer>(Pointer& pointer) {
    pointer = reinterpret_cast<Pointer>(take(reinterpret_cast<uintptr_t>(pointer)));
  };
  if constexpr (detail::kIsTyped<AnyRow>) {
    move(own.data);
  } else {
    move(own.values);
  }
  own.inverse_norm = kTerm == Term::UnitDifference ? take(own.inverse_norm) : 1;
  return own;
}

// Every lane passes the same queries and a row of its own, and gets that row's sums.
template <Term kTerm, int kLanes, bool kPrefetches = false, int kQueries, class T, class AnyRow>
__device__ __forceinline__ void sums_of_tile(const AnyRow* queries, AnyRow own, int64_t width,
                                             bool aligned, T (&sums)[kQueries]) {
  AnyRow rows[kLanes];
#pragma unroll
  for (int r = 0; r < kLanes; ++r) rows[r] = row_of_lane<kTerm, kLanes>(own, r);
  detail::sum_terms<kTerm, kLanes, kPrefetches>(queries, rows, width, aligned, sums);
}

// Every lane of a team passes the same row.
template <int kLanes, class T>
__device__ T inverse_norm(TypedRow<T> row, int64_t width, bool aligned) {
  double sum = 0;
#pragma unroll 4
  for (int64_t column = threadIdx.x % kLanes * kVecSize; column < width;
       column += kLanes * kVecSize) {
    for (const double value : load_vec4(row, column, width, aligned).values) {
      sum = fma(value, value, sum);
    }
  }
  return inverse_norm_from<T>(sum_lanes<kLanes>(sum));
}

}  // namespace torch_knn::cuda
