#pragma once

// The distances from some queries to all corpus rows. Only the products that are not 0 are formed.

#include "kernels/common/binary_search.h"
#include "kernels/common/problem.h"
#include "kernels/common/sparse/rows.h"

namespace torch_knn::sparse {

// The corpus's stored values, ordered by column and then by row.
struct Postings {
  const int32_t* rows;
  const double* values;
  // For each stored value of the queries, where the postings of its column begin and end.
  const int64_t* begins;
  const int64_t* ends;
};

// A tile's sums lie in the nearest cache, or in shared memory.
inline constexpr int kCpuTileRows = 4096;
inline constexpr int kGpuTileRows = 1024;

// A pair that takes no part gets NaN. An item is a query and a tile of corpus rows.
template <class T>
struct DistanceTiles {
  Measure<T> measure;
  Postings postings;  // Null for so few queries that merging rows costs less than sorting.
  Labels query_labels;
  Labels corpus_labels;
  bool same_group;
  bool exclude_self;
  int64_t first_query;
  int64_t queries;
  T* matrix;

  // The columns are taken in order, so a sum has the bits of Measure's.
  template <class Team>
  TORCH_KNN_PORTABLE void add_postings(const Measure<T>& own, int64_t row, Span tile, double* sums,
                                       Team team) const {
    const int64_t last = own.query.offsets[row + 1];
    for (int64_t first = own.query.offsets[row]; first < last; first += Team::kSize) {
      const int64_t entry = first + team.rank();
      int64_t begin = entry < last ? postings.begins[entry] : 0;
      int64_t end = entry < last ? postings.ends[entry] : 0;
      begin += first_where(end - begin,
                           [&](int64_t i) { return postings.rows[begin + i] >= tile.begin; });
      end = begin + first_where(end - begin < tile.size ? end - begin : tile.size, [&](int64_t i) {
              return postings.rows[begin + i] >= tile.begin + tile.size;
            });
      for (int member = 0; member < Team::kSize; ++member) {
        const int64_t from = team.from(member, begin);
        const int64_t to = team.from(member, end);
        if (from == to) continue;
        const double value = own.query.values[first + member];
        for (int64_t i = from + team.rank(); i < to; i += Team::kSize) {
          sums[postings.rows[i] - tile.begin] += own.shared_term(value, postings.values[i]);
        }
        team.sync();
      }
    }
  }

  template <Kind kMetric, class Team>
  TORCH_KNN_PORTABLE void fill(int64_t row, Span tile, double* sums, Team team) const {
    const Measure<T> own = {kMetric, measure.query, measure.corpus};
    for (int64_t i = team.rank(); i < tile.size; i += Team::kSize) {
      sums[i] = postings.begins ? 0 : own.shared_sum(row, tile.begin + i);
    }
    team.sync();
    if (postings.begins) add_postings(own, row, tile, sums, team);
    T* results = matrix + (row - first_query) * own.corpus.count + tile.begin;
    const double size = own.query.sizes[row];
    int doubts = 0;
    for (int64_t i = team.rank(); i < tile.size; i += Team::kSize) {
      const T quick = own.from_shared(sums[i], size, own.corpus.sizes[tile.begin + i]);
      doubts += std::isnan(quick) ? 1 : 0;
      results[i] = quick;
    }
    team.sync();
    const bool has_labels = query_labels.mask || corpus_labels.mask || query_labels.groups;
    const bool has_self = exclude_self && row >= tile.begin && row < tile.begin + tile.size;
    if (doubts == 0 && !has_labels && !has_self) return;
    for (int64_t i = team.rank(); i < tile.size; i += Team::kSize) {
      if (!allows(row, tile.begin + i)) {
        results[i] = kNaN<T>;
      } else if (std::isnan(results[i])) {
        results[i] = measure.from_differences(row, tile.begin + i);
      }
    }
  }

  TORCH_KNN_PORTABLE bool allows(int64_t row, int64_t other) const {
    return query_labels.takes_part(row) && corpus_labels.takes_part(other) &&
           (query_labels.query_group(row) == corpus_labels.corpus_group(other)) == same_group &&
           !(exclude_self && row == other);
  }

  // The metric becomes a constant, so that the loops have no branches.
  template <Kind kMetric = Kind::Euclidean, class Team>
  TORCH_KNN_PORTABLE void fill_by_metric(int64_t row, Span tile, double* sums, Team team) const {
    if (measure.metric == kMetric) return fill<kMetric>(row, tile, sums, team);
    if constexpr (kMetric != Kind::Hellinger) {
      fill_by_metric<static_cast<Kind>(static_cast<int>(kMetric) + 1)>(row, tile, sums, team);
    }
  }

  template <class Team>
  TORCH_KNN_PORTABLE void operator()(int64_t item, Team team) const {
    constexpr int kRows = Team::kSize == 1 ? kCpuTileRows : kGpuTileRows;
    // Items that run together share a tile's postings.
    const int64_t begin = item / queries * kRows;
    const int64_t left = measure.corpus.count - begin;
    typename Team::template Scratch<double, kRows> sums;
    fill_by_metric(first_query + item % queries, {begin, left < kRows ? left : kRows}, sums.data(),
                   team);
  }
};

}  // namespace torch_knn::sparse
