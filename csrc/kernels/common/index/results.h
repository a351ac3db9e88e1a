#pragma once

// Kernels over the results of an index's search. Where a search gives a query up, it leaves padding
// in its last column.

#include "kernels/common/problem.h"
#include "kernels/common/row_list.h"

namespace torch_knn {

// A query's results, k to a row. `places` say where the rows are stored, and may be null.
struct IndexResults {
  float* distances;
  int64_t* ids;
  int64_t* places;
  int64_t k;

  TORCH_KNN_PORTABLE bool is_full(int64_t query) const { return ids[query * k + k - 1] >= 0; }
};

// Lists the queries that were given up. An item is a query.
struct ListUnfinished {
  RowsView<float> query;
  IndexResults results;
  RowList unfinished;

  TORCH_KNN_PORTABLE void operator()(int64_t row) const {
    if (results.is_full(row)) return;
    if (query.is_finite(row)) {
      unfinished.append(row);
      return;
    }
    for (int64_t i = 0; i < results.k; ++i) results.distances[row * results.k + i] = kNaN<float>;
  }
};

// Gives the ids of rows that were chosen by their places, and puts equal distances in the order of
// ids. An item is a column of a listed query, and the first of a tie does the work for all of it.
// A query that is not finite gets NaN distances.
struct NameRows {
  RowList queries;
  RowsView<float> query_rows;
  const int64_t* ids_by_place;
  int64_t places_per_query;  // 0 where all queries share them.
  IndexResults results;

  TORCH_KNN_PORTABLE void operator()(int64_t item) const {
    const int64_t query = queries[item / results.k];
    const int64_t column = item % results.k;
    if (query < 0) return;
    const int64_t first = query * results.k + column;
    float* distances = results.distances + first;
    const int64_t* places = results.places + first;
    if (places[0] < 0) {
      results.ids[first] = -1;
      if (results.places[query * results.k] < 0 && !query_rows.is_finite(query)) {
        distances[0] = kNaN<float>;
      }
      return;
    }
    if (column > 0 && distances[-1] == distances[0]) return;
    int64_t tied = 0;
    do {
      results.ids[first + tied] = ids_by_place[query * places_per_query + places[tied]];
      ++tied;
    } while (column + tied < results.k && places[tied] >= 0 && distances[tied] == distances[0]);
    heap_sort(first, tied);
  }

 private:
  TORCH_KNN_PORTABLE void exchange(int64_t i, int64_t j) const {
    const int64_t id = results.ids[i];
    const int64_t place = results.places[i];
    results.ids[i] = results.ids[j];
    results.places[i] = results.places[j];
    results.ids[j] = id;
    results.places[j] = place;
  }

  TORCH_KNN_PORTABLE void sift(int64_t first, int64_t node, int64_t size) const {
    const int64_t* ids = results.ids + first;
    for (int64_t child = 2 * node + 1; child < size; node = child, child = 2 * node + 1) {
      if (child + 1 < size && ids[child] < ids[child + 1]) ++child;
      if (ids[node] >= ids[child]) return;
      exchange(first + node, first + child);
    }
  }

  TORCH_KNN_PORTABLE void heap_sort(int64_t first, int64_t size) const {
    for (int64_t node = size / 2 - 1; node >= 0; --node) sift(first, node, size);
    for (int64_t last = size - 1; last > 0; --last) {
      exchange(first, first + last);
      sift(first, 0, last);
    }
  }
};

// Adds what a search found among the places from `offset` on to what was found before them. An item
// is a listed query.
struct MergeRun {
  RowList queries;
  const float* distances;
  const int64_t* places;
  int64_t offset;
  IndexResults results;

  TORCH_KNN_PORTABLE void operator()(int64_t item) const {
    if (queries[item] < 0) return;
    const int64_t first = queries[item] * results.k;
    const auto earlier_leads = [&](int64_t earlier, int64_t later) {
      return places[later] < 0 ||
             (results.places[earlier] >= 0 && results.distances[earlier] <= distances[later]);
    };
    // First count how many each side gives. Then a merge from the back needs no other room.
    int64_t earlier = first;
    int64_t later = first;
    for (int64_t i = 0; i < results.k; ++i) ++(earlier_leads(earlier, later) ? earlier : later);
    for (int64_t target = first + results.k - 1; later > first; --target) {
      if (earlier == first || earlier_leads(earlier - 1, later - 1)) {
        results.distances[target] = distances[--later];
        results.places[target] = places[later] + offset;
      } else {
        results.distances[target] = results.distances[--earlier];
        results.places[target] = results.places[earlier];
      }
    }
  }
};

}  // namespace torch_knn
