#pragma once

// What the methods of a graph cost. Their results differ, so these ignore the model of GPU.

#include <cmath>
#include <cstdint>

namespace torch_knn::tuning {

// What a build trains on, for each row.
inline constexpr double kTrainingPairs = 1280;
inline constexpr int64_t kSampleRows = 1024;

// In the time that the exact search of a graph takes for one pair of rows. They were measured
// with 128 columns, on an H200 and on a CPU with AVX2.
struct GraphRates {
  double launches;     // Of a build and its checks, times the columns.
  double listed_pair;  // A row against a centroid, in a build.
  double probed_pair;
  double descent_entry;  // For each place in NN-descent's lists.

  static GraphRates of(bool is_cpu) {
    return is_cpu ? GraphRates{2e9, 3, 3, 1200} : GraphRates{2e12, 4, 7, 14000};
  }
};

class GraphCosts {
 public:
  GraphCosts(bool is_cpu, int64_t rows, int64_t width)
      : rates_(GraphRates::of(is_cpu)),
        rows_(static_cast<double>(rows)),
        columns_(static_cast<double>(width + 32)) {}

  double exact() const { return rows_ * rows_; }

  // With the exact search of the sample.
  double build() const {
    return rates_.launches / columns_ +
           rows_ * ((std::sqrt(rows_) + kTrainingPairs) * rates_.listed_pair + 2 * kSampleRows);
  }

  // `own_list` is the size of a row's own list, on average.
  double probing(int64_t n_probe, double own_list = 0) const {
    return rows_ * (own_list + std::sqrt(rows_) * static_cast<double>(n_probe)) *
           rates_.probed_pair;
  }

  double descent(int64_t length) const {
    return rates_.launches / columns_ + rows_ * static_cast<double>(length) * rates_.descent_entry;
  }

 private:
  GraphRates rates_;
  double rows_;
  double columns_;
};

}  // namespace torch_knn::tuning
