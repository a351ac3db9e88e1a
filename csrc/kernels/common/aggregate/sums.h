#pragma once

// Sums over neighbours, and their two transposes. docs/methods/aggregate.md has the method.

#include "kernels/common/aggregate/columns.h"
#include "kernels/common/items.h"
#include "kernels/common/metric.h"

namespace torch_knn {

// Each of a part's n queries names k of the part's rows. Pairs and rows count over all parts.
template <class T>
struct NeighborPairs {
  const int64_t* indices;
  const T* weights;        // Null for ones.
  const int32_t* choices;  // For each column of a query, the only neighbour that counts; or null.
  Divisor n;
  Divisor k;
  int64_t rows;

  // -1 for padding, and for an index out of range.
  TORCH_KNN_PORTABLE int64_t row_of(int64_t part, int64_t index) const {
    return index >= 0 && index < rows ? part * rows + index : -1;
  }

  TORCH_KNN_PORTABLE int64_t row_of(int64_t pair) const {
    return row_of(pair / k / n, indices[pair]);
  }

  // Adds factor(i) * value to each sum, or only to those whose choice is this neighbour.
  template <class Run, class Factor, int kCount>
  TORCH_KNN_PORTABLE void add_products(Run run, int64_t query, int64_t neighbor,
                                       const Factor& factor, const auto& columns,
                                       Columns<T, kCount>& sums) const {
    const auto sum_at = [&](int i) {
      return multiply_add(factor(i), T(columns.values[i]), sums.values[i]);
    };
    if (!choices) {
      for (int i = 0; i < run.span(); ++i) sums.values[i] = sum_at(i);
      return;
    }
    const auto chosen = run.load(choices, query);
    for (int i = 0; i < run.span(); ++i) {
      const T sum = sum_at(i);
      sums.values[i] = chosen.values[i] == static_cast<int32_t>(neighbor) ? sum : sums.values[i];
    }
  }

  TORCH_KNN_PORTABLE T weight(int64_t pair) const { return weights ? weights[pair] : T(1); }

  // The result of a query without neighbours. One that held NaN has NaN weights, which must show.
  TORCH_KNN_PORTABLE T empty_result(int64_t query) const {
    bool has_nan = false;
    TORCH_KNN_NO_UNROLL
    for (int32_t neighbor = 0; neighbor < k; ++neighbor) {
      has_nan |= std::isnan(weight(query * k + neighbor));
    }
    return has_nan ? kNaN<T> : 0;
  }
};

// Calls visit(neighbour, weight, columns) for a query's neighbours, in order. Returns whether all
// its indices were in range.
template <class Value, class T, class Run, class Visit>
TORCH_KNN_PORTABLE bool for_each_neighbor(const NeighborPairs<T>& pairs, const Value* values,
                                          int64_t query, Run run, const Visit& visit) {
  const int64_t part = query / pairs.n;
  bool is_valid = true;
  TORCH_KNN_NO_UNROLL
  for (int32_t neighbor = 0; neighbor < pairs.k; ++neighbor) {
    const int64_t pair = query * pairs.k + neighbor;
    const T weight = pairs.weight(pair);
    const int64_t row = pairs.row_of(part, pairs.indices[pair]);
    is_valid &= row >= 0 || pairs.indices[pair] == -1;
    if (row >= 0) visit(neighbor, weight, run.load(values, row));
  }
  return is_valid;
}

// An item is a run of a query's columns.
template <class Value, class Shape>
struct SumNeighbors {
  using T = SumOf<Value>;
  // Neighbours are summed in blocks of so many, which keeps a long sum accurate.
  static constexpr int32_t kBlock = 512;

  NeighborPairs<T> pairs;
  ColumnRuns<Shape> runs;
  const Value* values;
  bool averages;
  Value* results;

  TORCH_KNN_PORTABLE void operator()(int64_t item) const {
    runs.visit_item(item, [&](int64_t query, auto run) {
      auto totals = run.filled(T(0));
      auto sums = run.filled(T(0));
      int32_t count = 0;
      const auto add = [&](int32_t neighbor, T weight, const auto& columns) {
        pairs.add_products(run, query, neighbor, [&](int) { return weight; }, columns, sums);
        if (++count % kBlock != 0) return;
        for (int i = 0; i < run.span(); ++i) {
          totals.values[i] += sums.values[i];
          sums.values[i] = 0;
        }
      };
      const bool is_valid = for_each_neighbor(pairs, values, query, run, add);
      if (count == 0) totals = run.filled(pairs.empty_result(query));
      for (int i = 0; i < run.span(); ++i) {
        sums.values[i] = is_valid ? sums.values[i] + totals.values[i] : kNaN<T>;
      }
      if (averages && count > 0) {
        for (int i = 0; i < run.span(); ++i) sums.values[i] /= static_cast<T>(count);
      }
      run.store(results, query, sums);
    });
  }
};

// The greatest or least product, and the first neighbour that gives it. NaN beats any number.
template <class Value, class Shape>
struct ChooseNeighbors {
  using T = SumOf<Value>;
  static constexpr int kCount = Shape::kCount;

  NeighborPairs<T> pairs;
  ColumnRuns<Shape> runs;
  const Value* values;
  T sign;  // -1 for the least.
  Value* results;
  int32_t* choices;

  TORCH_KNN_PORTABLE void operator()(int64_t item) const {
    runs.visit_item(item, [&](int64_t query, auto run) {
      auto best = run.filled(T(0));
      auto chosen = run.filled(int32_t{-1});
      bool is_first = true;
      const auto take = [&](int32_t neighbor, T weight, const auto& columns) {
        for (int i = 0; i < run.span(); ++i) {
          const T product = sign * weight * T(columns.values[i]);
          // NOLINTNEXTLINE(bugprone-signed-bitwise): branches would keep this out of vectors.
          const bool wins = is_first | (!(product <= best.values[i]) & !std::isnan(best.values[i]));
          best.values[i] = wins ? product : best.values[i];
          chosen.values[i] = wins ? neighbor : chosen.values[i];
        }
        is_first = false;
      };
      const bool is_valid = for_each_neighbor(pairs, values, query, run, take);
      const T empty = is_first ? pairs.empty_result(query) : 0;
      for (int i = 0; i < run.span(); ++i) {
        best.values[i] = !is_valid ? kNaN<T> : is_first ? empty : sign * best.values[i];
      }
      run.store(results, query, best);
      run.store(choices, query, chosen);
    });
  }
};

// For each pair, the dot product of its row's values with its query's.
template <class Value, class Shape>
struct DotNeighbors {
  using T = SumOf<Value>;
  static constexpr int kCount = Shape::kCount;
  static constexpr int kTeamLanes = sizeof(Value) == 2 ? 4 : 8;

  NeighborPairs<T> pairs;
  ColumnRuns<Shape> runs;
  const Value* values;
  const Value* of_queries;
  T* dots;

  template <class Team>
  TORCH_KNN_PORTABLE void operator()(int64_t pair, Team team) const {
    const int64_t query = pair / pairs.k;
    const int64_t neighbor = pair - query * pairs.k;
    const int64_t row = pairs.row_of(query / pairs.n, pairs.indices[pair]);
    T dot = 0;
    TORCH_KNN_NO_UNROLL
    for (int64_t which = team.rank(); row >= 0 && which < runs.per_row; which += Team::kSize) {
      runs.visit(which, [&](auto run) {
        const auto own = run.load(of_queries, query);
        const auto factor = [&](int i) { return T(own.values[i]); };
        auto products = run.filled(T(0));
        pairs.add_products(run, query, neighbor, factor, run.load(values, row), products);
        dot += run.sum_of(products);
      });
    }
    dot = team.sum(dot);
    if (team.rank() == 0) dots[pair] = dot;
  }
};

// Each pair's row, for the reverse adjacency.
template <class Label>
struct LabelPairs {
  NeighborPairs<float> pairs;
  Label* labels;

  TORCH_KNN_PORTABLE void operator()(int64_t pair) const {
    labels[pair] = static_cast<Label>(pairs.row_of(pair));
  }
};

// Many queries may choose one row. So the reverse adjacency is cut into chunks, and those that lie
// within one row's pairs are summed first, side by side.
inline constexpr int64_t kChunkPairs = 128;

// Sums the queries' values into the rows that they chose. An item is a run of columns of a chunk,
// and in the second pass of a row.
template <class Value, class Shape>
struct SumChoosers {
  using T = SumOf<Value>;
  static constexpr int kCount = Shape::kCount;

  NeighborPairs<T> pairs;
  ColumnRuns<Shape> runs;
  Partition by_row;  // Cuts `order`.
  const int64_t* order;
  const Value* of_queries;
  T* chunk_sums;
  Value* results;  // Null in the first pass.

  TORCH_KNN_PORTABLE void operator()(int64_t item) const {
    runs.visit_item(item, [&](int64_t owner, auto run) {
      results ? sum_row(owner, run) : sum_chunk(owner, run);
    });
  }

 private:
  template <class Run>
  TORCH_KNN_PORTABLE void sum_chunk(int64_t chunk, Run run) const {
    const int64_t begin = chunk * kChunkPairs;
    const int64_t row = pairs.row_of(order[begin]);
    if (row < 0 || row != pairs.row_of(order[begin + kChunkPairs - 1])) return;
    auto sums = run.filled(T(0));
    add_pairs(begin, begin + kChunkPairs, run, sums);
    run.store(chunk_sums, chunk, sums);
  }

  template <class Run>
  TORCH_KNN_PORTABLE void sum_row(int64_t row, Run run) const {
    int64_t begin = by_row.ptr[row];
    const int64_t end = by_row.ptr[row + 1];
    auto sums = run.filled(T(0));
    if (end - begin >= kChunkPairs) {
      const int64_t first_chunk = ceil_div(begin, kChunkPairs);
      const int64_t end_chunk = end / kChunkPairs;
      add_pairs(begin, first_chunk * kChunkPairs, run, sums);
      TORCH_KNN_NO_UNROLL
      for (int64_t chunk = first_chunk; chunk < end_chunk; ++chunk) {
        const auto more = run.load(chunk_sums, chunk);
        for (int i = 0; i < run.span(); ++i) sums.values[i] += more.values[i];
      }
      begin = end_chunk * kChunkPairs;
    }
    add_pairs(begin, end, run, sums);
    run.store(results, row, sums);
  }

  template <class Run>
  TORCH_KNN_PORTABLE void add_pairs(int64_t begin, int64_t end, Run run,
                                    Columns<T, kCount>& sums) const {
    TORCH_KNN_NO_UNROLL
    for (int64_t place = begin; place < end; ++place) {
      const int64_t pair = order[place];
      const int64_t query = pair / pairs.k;
      const T weight = pairs.weight(pair);
      pairs.add_products(
          run, query, pair - query * pairs.k, [&](int) { return weight; },
          run.load(of_queries, query), sums);
    }
  }
};

}  // namespace torch_knn
