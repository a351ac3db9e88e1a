#pragma once

// A query that could not be searched gets NaN distances. As padding, it would drop out of a loss
// unseen.

#include "kernels/common/problem.h"

namespace torch_knn {

// A ragged batch's offsets before they were clamped; null if they were checked instead.
struct GivenOffsets {
  const int64_t* of_queries;
  const int64_t* of_corpus;

  // Whether an offset that bounds this item was out of order or range.
  TORCH_KNN_PORTABLE bool spoil(const Items& items, int64_t item) const {
    const auto was_clamped = [&](int64_t place) {
      return place >= 0 && place <= items.output.count &&
             (of_queries[place] != items.output.ptr[place] ||
              of_corpus[place] != items.corpus.ptr[place]);
    };
    return of_queries && (was_clamped(item) || was_clamped(item + 1));
  }
};

// Runs after a search. An item is a row of its results.
template <class T>
struct MarkFailedQueries {
  TypedRows<T> query;  // Of width 0 where its values are bits, which are never at fault.
  Labels labels;
  Items items;
  GivenOffsets given;
  T* distances;
  int64_t* indices;
  int64_t k;

  TORCH_KNN_PORTABLE bool has_failed(int64_t row) const {
    if (!given.of_queries && indices[row * k] >= 0) return false;
    const int64_t part = items.output.part_of(row);
    if (given.spoil(items, part)) return true;
    if (part < 0 || part == items.output.count || indices[row * k] >= 0) return false;
    const int64_t query_row = items[part].query_row(row);
    return labels.takes_part(query_row) && !query[query_row].is_finite(query.width);
  }

  TORCH_KNN_PORTABLE void operator()(int64_t row) const {
    if (!has_failed(row)) return;
    for (int64_t place = row * k; place < (row + 1) * k; ++place) {
      distances[place] = kNaN<T>;
      indices[place] = -1;
    }
  }
};

}  // namespace torch_knn
