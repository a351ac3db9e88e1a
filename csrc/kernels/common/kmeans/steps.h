#pragma once

// The steps of k-means that follow the assignment. Clusters count through the whole batch.

#include <cmath>

#include "kernels/common/problem.h"
#include "kernels/common/random.h"

namespace torch_knn::kmeans_kernels {

// Draws one row from each of `count` even runs of the rows. An item is a run.
struct DrawRows {
  int64_t rows;
  int64_t count;
  uint64_t key;
  int64_t* drawn;

  TORCH_KNN_PORTABLE void operator()(int64_t run) const {
    const int64_t begin = run * rows / count;
    const auto size = static_cast<uint64_t>((run + 1) * rows / count - begin);
    drawn[run] = begin + static_cast<int64_t>(derive_key(key, run) % size);
  }
};

// Of the differences from the centroid so far, which keeps them accurate far from the origin.
struct Moments {
  double sum;
  double squares;
};

inline constexpr int64_t kBlockRows = 32;

template <class T>
struct Clusters {
  TypedRows<T> rows;
  const int64_t* order;  // The rows, cluster by cluster.
  Partition members;     // Cuts `order`.
  T* centroids;
};

// An item is one column of a block of a cluster's members.
template <class T>
struct SumBlocks {
  Clusters<T> clusters;
  Moments* moments;

  TORCH_KNN_PORTABLE void operator()(int64_t item) const {
    const int64_t width = clusters.rows.width;
    const int64_t column = item % width;
    const BlockPlace place = clusters.members.locate(item / width, kBlockRows);
    const Span members = clusters.members.span(place.part);
    const int64_t left = members.size - place.offset;
    const int64_t* order = clusters.order + members.begin + place.offset;
    const double centre = clusters.centroids[place.part * width + column];
    Moments total = {0, 0};
    clusters.rows[0].visit([&](const auto* values) {
      const auto add = [&](int64_t i) {
        const double difference = T(values[order[i] * width + column]) - centre;
        total.sum += difference;
        total.squares += difference * difference;
      };
      // A fixed count lets the loads of a whole block travel together.
      if (left >= kBlockRows) {
        for (int64_t i = 0; i < kBlockRows; ++i) add(i);
      } else {
        for (int64_t i = 0; i < left; ++i) add(i);
      }
    });
    moments[item] = total;
  }
};

// An item is one column of a cluster.
template <class T>
struct MoveToMeans {
  Clusters<T> clusters;
  const Moments* moments;
  double* errors;  // Squared differences from the new centroid.

  TORCH_KNN_PORTABLE void operator()(int64_t item) const {
    const int64_t width = clusters.rows.width;
    const int64_t size = clusters.members.span(item / width).size;
    const Moments* own =
        moments + clusters.members.first_block(item / width, kBlockRows) * width + item % width;
    Moments total = {0, 0};
    for (int64_t block = 0; block < ceil_div(size, kBlockRows); ++block) {
      total.sum += own[block * width].sum;
      total.squares += own[block * width].squares;
    }
    const double shift = size > 0 ? total.sum / static_cast<double>(size) : 0;
    const auto mean = static_cast<T>(clusters.centroids[item] + shift);
    if (std::isfinite(mean)) clusters.centroids[item] = mean;
    // What is left of equal rows is rounding, and must not pass for something to split.
    const double error = total.squares - shift * total.sum;
    errors[item] = error > 0x1p-40 * total.squares ? error : 0;
  }
};

// A cluster's load is what it could gain from a second centroid, and its price what it would lose
// by giving up its own. Both are in rows where sizes are to be even, and otherwise in squared
// error. An item is a cluster.
template <class T>
struct Appraise {
  Partition members;
  int64_t width;
  int64_t per_item;
  const double* errors;
  const T* gaps;  // Squared, to the nearest other centroid. Null where sizes are to be even.
  const int64_t* nearest;
  double* negated_loads;
  double* prices;  // Negative for an empty cluster.

  TORCH_KNN_PORTABLE void operator()(int64_t cluster) const {
    double error = 0;
    for (int64_t column = 0; column < width; ++column) error += errors[cluster * width + column];
    const int64_t size = members.span(cluster).size;
    const double load = gaps ? error : static_cast<double>(size);
    const double price = gaps ? merge_cost(cluster, size) : static_cast<double>(size);
    negated_loads[cluster] = error > 0 ? -load : 0;
    prices[cluster] = size == 0 ? -1 : price;
  }

  // Ward's. Of two neighbours, only the smaller may go.
  TORCH_KNN_PORTABLE double merge_cost(int64_t cluster, int64_t size) const {
    if (nearest[cluster] < 0) return kInfinity<double>;
    const int64_t other = cluster / per_item * per_item + nearest[cluster];
    const int64_t other_size = members.span(other).size;
    if (other_size < size || (other_size == size && other < cluster)) return kInfinity<double>;
    return gaps[cluster] * static_cast<double>(size * other_size) /
           static_cast<double>(size + other_size);
  }
};

// Moves the i-th cheapest centroid of a batch item into its i-th heaviest cluster, if that pays. An
// item is an i.
template <class T>
struct Reseed {
  Clusters<T> clusters;
  int64_t per_item;
  const double* negated_loads;
  const double* prices;
  const double* negated_totals;  // By batch item.
  const int64_t* heaviest;       // These two count within the batch item.
  const int64_t* cheapest;
  bool only_empty;
  uint64_t key;

  TORCH_KNN_PORTABLE void operator()(int64_t place) const {
    const int64_t heavy = place / per_item * per_item + heaviest[place];
    const int64_t cheap = place / per_item * per_item + cheapest[place];
    const double load = -negated_loads[heavy];
    // No cluster is on both sides of this limit, so no two items write one centroid.
    const double limit = -1.5 * negated_totals[place / per_item] / static_cast<double>(per_item);
    const bool pays =
        !only_empty && load > limit && -negated_loads[cheap] <= limit && prices[cheap] < load / 4;
    if (!(pays || (prices[cheap] < 0 && load > 0))) return;

    // The two part along the line to a random member, and so share the cluster about evenly.
    const Span members = clusters.members.span(heavy);
    const uint64_t drawn = derive_key(key, place % per_item) % members.size;
    const TypedRow<T> member = clusters.rows[clusters.order[members.begin + drawn]];
    const int64_t width = clusters.rows.width;
    for (int64_t column = 0; column < width; ++column) {
      const T centre = clusters.centroids[heavy * width + column];
      const T step = member[column] / 8 - centre / 8;
      clusters.centroids[cheap * width + column] = centre + step;
      if (std::isfinite(centre - step)) clusters.centroids[heavy * width + column] = centre - step;
    }
  }
};

// Sums in a fixed order. An item is a run of one batch item's values.
struct SumRuns {
  const double* values;
  int64_t length;  // Of a batch item.
  int64_t run;
  double* sums;

  TORCH_KNN_PORTABLE void operator()(int64_t item) const {
    const int64_t runs = ceil_div(length, run);
    const int64_t begin = item % runs * run;
    double sum = 0;
    for (int64_t i = begin; i < length && i < begin + run; ++i) {
      sum += values[item / runs * length + i];
    }
    sums[item] = sum;
  }
};

}  // namespace torch_knn::kmeans_kernels
