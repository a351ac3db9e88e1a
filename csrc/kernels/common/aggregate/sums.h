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
  int64_t n;
  int64_t k;
  int64_t rows;

  // -1 for padding, and for an index out of range.
  TORCH_KNN_PORTABLE int64_t row_of(int64_t part, int64_t index) const {
    return index >= 0 && index < rows ? part * rows + index : -1;
  }

  TORCH_KNN_PORTABLE T weight(int64_t pair) const { return weights ? weights[pair] : T(1); }
};

// So many loads of a GPU thread are in flight together.
template <int kCount>
inline constexpr int kPairsAtOnce = kCount == kCpuColumns ? 1 : 4;

// Calls visit(neighbour, weight, columns) for a query's neighbours, in order. Returns whether all
// its indices were in range.
template <class Value, class T, int kCount, bool kIsWhole, class Visit>
TORCH_KNN_PORTABLE bool for_each_neighbor(const NeighborPairs<T>& pairs, const Value* values,
                                          int64_t query, ColumnRun<kCount, kIsWhole> run,
                                          const Visit& visit) {
  constexpr int kAtOnce = kPairsAtOnce<kCount>;
  const int64_t part = query / pairs.n;
  bool is_valid = true;
  for (int64_t first = 0; first < pairs.k; first += kAtOnce) {
    int64_t rows[kAtOnce];
    T weights[kAtOnce];
    Columns<Value, kCount> columns[kAtOnce];
    for (int j = 0; j < kAtOnce; ++j) {
      const bool exists = first + j < pairs.k;
      const int64_t index = exists ? pairs.indices[query * pairs.k + first + j] : -1;
      weights[j] = exists ? pairs.weight(query * pairs.k + first + j) : 0;
      rows[j] = pairs.row_of(part, index);
      is_valid &= rows[j] >= 0 || index == -1;
    }
    for (int j = 0; j < kAtOnce; ++j) {
      if (rows[j] >= 0) columns[j] = run.load(values, rows[j]);
    }
    for (int j = 0; j < kAtOnce; ++j) {
      if (rows[j] >= 0) visit(static_cast<int32_t>(first + j), weights[j], columns[j]);
    }
  }
  return is_valid;
}

// An item is a run of a query's columns.
template <class Value, int kCount>
struct SumNeighbors {
  using T = SumOf<Value>;

  NeighborPairs<T> pairs;
  ColumnRuns<kCount> runs;
  const Value* values;
  Value* results;

  TORCH_KNN_PORTABLE void operator()(int64_t item) const {
    const int64_t query = item / runs.per_row();
    runs.visit(item % runs.per_row(), [&](auto run) {
      Columns<T, kCount> sums = {};
      Columns<int32_t, kCount> choices = {};
      if (pairs.choices) choices = run.load(pairs.choices, query);
      const auto add = [&](int32_t neighbor, T weight, const Columns<Value, kCount>& columns) {
        for (int i = 0; i < run.span(); ++i) {
          const T sum = multiply_add(weight, T(columns.values[i]), sums.values[i]);
          sums.values[i] = !pairs.choices || choices.values[i] == neighbor ? sum : sums.values[i];
        }
      };
      if (!for_each_neighbor(pairs, values, query, run, add)) {
        for (T& sum : sums.values) sum = kNaN<T>;
      }
      run.store(results, query, sums);
    });
  }
};

// The greatest or least product, and the first neighbour that gives it. NaN beats any number.
template <class Value, int kCount>
struct ChooseNeighbors {
  using T = SumOf<Value>;

  NeighborPairs<T> pairs;
  ColumnRuns<kCount> runs;
  const Value* values;
  T sign;  // -1 for the least.
  Value* results;
  int32_t* choices;

  TORCH_KNN_PORTABLE void operator()(int64_t item) const {
    const int64_t query = item / runs.per_row();
    runs.visit(item % runs.per_row(), [&](auto run) {
      Columns<T, kCount> best = {};
      Columns<int32_t, kCount> chosen;
      for (int32_t& neighbor : chosen.values) neighbor = -1;
      bool is_first = true;
      const auto take = [&](int32_t neighbor, T weight, const Columns<Value, kCount>& columns) {
        for (int i = 0; i < run.span(); ++i) {
          const T product = sign * weight * T(columns.values[i]);
          const bool wins = is_first | (!(product <= best.values[i]) & !std::isnan(best.values[i]));
          best.values[i] = wins ? product : best.values[i];
          chosen.values[i] = wins ? neighbor : chosen.values[i];
        }
        is_first = false;
      };
      const bool is_valid = for_each_neighbor(pairs, values, query, run, take);
      for (T& value : best.values) value = !is_valid ? kNaN<T> : is_first ? 0 : sign * value;
      run.store(results, query, best);
      run.store(choices, query, chosen);
    });
  }
};

// For each pair, the dot product of its row's values with its query's.
template <class Value, int kCount>
struct DotNeighbors {
  using T = SumOf<Value>;

  static constexpr int kTeamLanes = 8;

  NeighborPairs<T> pairs;
  ColumnRuns<kCount> runs;
  const Value* values;
  const Value* of_queries;
  T* dots;

  template <class Team>
  TORCH_KNN_PORTABLE void operator()(int64_t pair, Team team) const {
    const int64_t query = pair / pairs.k;
    const int64_t neighbor = pair - query * pairs.k;
    const int64_t row = pairs.row_of(query / pairs.n, pairs.indices[pair]);
    Columns<T, kCount> sums = {};
    for (int64_t which = team.rank(); row >= 0 && which < runs.per_row(); which += Team::kSize) {
      runs.visit(which, [&](auto run) {
        const auto own = run.load(of_queries, query);
        const auto other = run.load(values, row);
        Columns<int32_t, kCount> choices = {};
        if (pairs.choices) choices = run.load(pairs.choices, query);
        for (int i = 0; i < run.span(); ++i) {
          const T sum = multiply_add(T(own.values[i]), T(other.values[i]), sums.values[i]);
          sums.values[i] = !pairs.choices || choices.values[i] == neighbor ? sum : sums.values[i];
        }
      });
    }
    T dot = 0;
    for (const T sum : sums.values) dot += sum;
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
    const int64_t part = pair / (pairs.n * pairs.k);
    labels[pair] = static_cast<Label>(pairs.row_of(part, pairs.indices[pair]));
  }
};

// Many queries may choose one row. So the reverse adjacency is cut into chunks, and those that lie
// within one row's pairs are summed first, side by side.
inline constexpr int64_t kChunkPairs = 128;

// Sums the queries' values into the rows that they chose. An item is a run of columns of a chunk,
// and in the second pass of a row.
template <class Value, int kCount>
struct SumChoosers {
  using T = SumOf<Value>;

  NeighborPairs<T> pairs;
  ColumnRuns<kCount> runs;
  Partition by_row;  // Cuts `order`.
  const int64_t* order;
  const Value* of_queries;
  T* chunk_sums;
  Value* results;  // Null in the first pass.

  TORCH_KNN_PORTABLE void operator()(int64_t item) const {
    const int64_t owner = item / runs.per_row();
    runs.visit(item % runs.per_row(),
               [&](auto run) { results ? sum_row(owner, run) : sum_chunk(owner, run); });
  }

 private:
  TORCH_KNN_PORTABLE int64_t row_at(int64_t place) const {
    return pairs.row_of(order[place] / (pairs.n * pairs.k), pairs.indices[order[place]]);
  }

  template <class Run>
  TORCH_KNN_PORTABLE void sum_chunk(int64_t chunk, Run run) const {
    const int64_t begin = chunk * kChunkPairs;
    const int64_t row = row_at(begin);
    if (row < 0 || row != row_at(begin + kChunkPairs - 1)) return;
    Columns<T, kCount> sums = {};
    add_pairs(begin, begin + kChunkPairs, run, sums);
    run.store(chunk_sums, chunk, sums);
  }

  template <class Run>
  TORCH_KNN_PORTABLE void sum_row(int64_t row, Run run) const {
    int64_t begin = by_row.ptr[row];
    const int64_t end = by_row.ptr[row + 1];
    const int64_t first_chunk = ceil_div(begin, kChunkPairs);
    const int64_t end_chunk = end / kChunkPairs;
    Columns<T, kCount> sums = {};
    if (first_chunk < end_chunk) {
      add_pairs(begin, first_chunk * kChunkPairs, run, sums);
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
    for (int64_t place = begin; place < end; ++place) {
      const int64_t pair = order[place];
      const int64_t query = pair / pairs.k;
      const auto neighbor = static_cast<int32_t>(pair - query * pairs.k);
      const T weight = pairs.weight(pair);
      const auto columns = run.load(of_queries, query);
      Columns<int32_t, kCount> choices = {};
      if (pairs.choices) choices = run.load(pairs.choices, query);
      for (int i = 0; i < run.span(); ++i) {
        const T sum = multiply_add(weight, T(columns.values[i]), sums.values[i]);
        sums.values[i] = !pairs.choices || choices.values[i] == neighbor ? sum : sums.values[i];
      }
    }
  }
};

}  // namespace torch_knn
