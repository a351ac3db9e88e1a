#pragma once

// The work of a softmin, as hosts hand it to either back end.

#include "kernels/common/exact/failed_queries.h"
#include "kernels/common/softmin/soft_sum.h"

namespace torch_knn {

template <class T>
struct Temperature {
  const T* on_device;  // Null if the host knew the value.
  T known;

  TORCH_KNN_PORTABLE T value() const { return on_device ? *on_device : known; }
  TORCH_KNN_PORTABLE bool is_valid() const { return value() > 0 && value() < kInfinity<T>; }

  // Turns a difference of costs into an exponent of 2.
  TORCH_KNN_PORTABLE T rate() const {
    return std::fmin(T(1.4426950408889634) / value(), kLargest<T>);
  }
};

// Nothing is broadcast, so a query's row is also that of its result.
template <class T>
struct Softmin {
  Search<T> search;  // Its k and its results are unused.
  const T* biases;
  Temperature<T> temperature;

  TORCH_KNN_PORTABLE const TypedRows<T>& rows(Side side) const {
    return side == Side::Query ? search.query : search.corpus;
  }

  TORCH_KNN_PORTABLE const Partition& parts(Side side) const {
    return side == Side::Query ? search.items.output : search.items.corpus;
  }

  // For a pair that is eligible. One at a distance that is not finite takes no part.
  TORCH_KNN_PORTABLE static T cost(T distance, T bias) {
    return std::abs(distance) < kInfinity<T> ? distance + bias : kInfinity<T>;
  }

  TORCH_KNN_PORTABLE Pairs<T> all_pairs() const {
    return {search.query, search.corpus, search.items, nullptr, search.items.corpus.max_size,
            search.metric};
  }
};

// A sum over the other side's rows is cut into splits, if one side has too few rows to fill the
// device. Each split is a whole number of steps.
TORCH_KNN_PORTABLE inline Span split_of(int64_t rows, int64_t split, int64_t splits, int64_t step) {
  const int64_t size = round_up(ceil_div(rows, splits), step);
  const int64_t left = rows - split * size;
  return {split * size, left < 0 ? 0 : left < size ? left : size};
}

template <class T>
struct SoftminSums {
  Softmin<T> softmin;
  int64_t splits;
  SoftSum<T>* sums;  // [split][query]
};

template <class T>
struct SoftminUpstream {
  Softmin<T> softmin;
  const SoftState<T>* states;
  const T* upstream;

  TORCH_KNN_PORTABLE SoftWeights<T> weights(int64_t query) const {
    const SoftState<T> state = states[query];
    if (state.inverse_sum == 0) return SoftWeights<T>::none();
    return {state.base, upstream[query] * state.inverse_sum};
  }
};

// Of one side. Kernels add to the gradients, either of which may be null.
template <class T>
struct SoftminGradient : SoftminUpstream<T> {
  Side side;
  int64_t splits;
  T* of_rows;    // [split][row][column]
  T* of_biases;  // [split][row]
};

// An item is a query, and its team shares the splits.
template <class T>
struct FinishSoftmin {
  static constexpr int kTeamLanes = 8;

  SoftminSums<T> work;
  GivenOffsets given;
  T* results;
  SoftState<T>* states;

  template <class Team>
  TORCH_KNN_PORTABLE void operator()(int64_t query, Team team) const {
    const Search<T>& search = work.softmin.search;
    const int64_t part = search.items.output.part_of(query);
    const bool has_failed = !work.softmin.temperature.is_valid() || given.spoil(search.items, part);
    T result = has_failed ? kNaN<T> : kInfinity<T>;
    SoftState<T> state = {};
    if (!has_failed && part >= 0 && part < search.items.output.count &&
        search.query_labels.takes_part(query)) {
      result = softmin_of(query, total_of(query, team), state);
    }
    if (team.rank() != 0) return;
    results[query] = result;
    states[query] = state;
  }

 private:
  template <class Team>
  TORCH_KNN_PORTABLE SoftSum<T> total_of(int64_t query, Team team) const {
    const T rate = work.softmin.temperature.rate();
    SoftSum<T> own;
    for (int64_t split = team.rank(); split < work.splits; split += Team::kSize) {
      own.merge(work.sums[split * work.softmin.search.query.rows + query], rate);
    }
    const T least = team.least(own.base);
    if (least < own.base) own.lower_to(least, rate);
    return {least, team.sum(own.sum), team.sum(own.moment)};
  }

  TORCH_KNN_PORTABLE T softmin_of(int64_t query, SoftSum<T> total, SoftState<T>& state) const {
    const TypedRows<T>& queries = work.softmin.search.query;
    if (total.sum == 0) return queries[query].is_finite(queries.width) ? kInfinity<T> : kNaN<T>;
    if (total.base == -kInfinity<T>) return total.base;
    const double log_sum = std::log(total.sum);
    const auto result = static_cast<T>(total.base - work.softmin.temperature.value() * log_sum);
    if (std::isfinite(result)) {
      state = {total.base, static_cast<T>(1 / total.sum),
               static_cast<T>(log_sum - 0.6931471805599453 * total.moment / total.sum)};
    }
    return result;
  }
};

// An item is one value of a gradient.
template <class T>
struct AddSplits {
  const T* parts;
  int64_t splits;
  int64_t size;
  T* totals;

  TORCH_KNN_PORTABLE void operator()(int64_t place) const {
    double total = 0;
    TORCH_KNN_UNROLL
    for (int64_t split = 0; split < splits; ++split) total += parts[split * size + place];
    totals[place] = static_cast<T>(total);
  }
};

// An item is a query.
template <class T>
struct TemperatureGradient {
  struct Total {
    double sum = 0;

    TORCH_KNN_PORTABLE void add(const Total& other) { sum += other.sum; }
  };

  const SoftState<T>* states;
  const T* upstream;
  T* gradient;

  TORCH_KNN_PORTABLE Total operator()(int64_t query) const {
    return {states[query].inverse_sum == 0 ? 0 : -double{upstream[query]} * states[query].entropy};
  }

  TORCH_KNN_PORTABLE void finish(const Total& total) const {
    *gradient = static_cast<T>(total.sum);
  }
};

}  // namespace torch_knn
