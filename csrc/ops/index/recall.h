#pragma once

// What both indexes need to keep a recall. docs/recall.md has the method.

#include <array>

#include "ops/index/found.h"
#include "tuning/index_times.h"

namespace torch_knn {

inline constexpr double kDefaultRecall = 0.95;

double checked_recall(double recall);

// A quantity that was measured for some values of k and of the recall. It is part of a header, so
// its shape is a stored format.
struct RecallTable {
  static constexpr std::array<int64_t, 3> kCounts = {1, 10, 100};
  static constexpr std::array<double, 7> kRecalls = {0.5, 0.8, 0.9, 0.95, 0.98, 0.99, 0.998};
  static constexpr int64_t kSize = kCounts.size() * kRecalls.size();

  // Infinite where nothing was measured, or nothing sufficed.
  std::array<double, kSize> values = filled(kInfinity<double>);

  static constexpr std::array<double, kSize> filled(double value) {
    std::array<double, kSize> all = {};
    all.fill(value);
    return all;
  }

  // `measure` takes a place in kCounts, and a recall.
  template <class Measure>
  void fill(const Measure& measure) {
    for (size_t i = 0; i < values.size(); ++i) {
      values.at(i) = measure(i / kRecalls.size(), kRecalls.at(i % kRecalls.size()));
    }
  }

  // Past the last k it grows as it did before. Past the last recall it is infinite.
  double at(int64_t k, double recall) const;
};

// The queries that an index is calibrated on: first some of its rows, then families of queries that
// are unlike them.
struct TrialQueries {
  // The sizes of a trial whose scale is 1.
  static constexpr int64_t kRows = 320;
  static constexpr int64_t kFamilies = 3;
  static constexpr int64_t kFamilySize = 64;
  // An index with fewer rows is always searched exactly.
  static constexpr int64_t kLeastIndexSize = 512;

  int64_t scale;
  at::Tensor queries;
  at::Tensor own_places;  // Where each is stored, or -1.

  // Draws the places of a trial's rows.
  static at::Tensor draw(const at::Tensor& places, uint64_t key, int64_t scale = 1);

  TrialQueries(const at::Tensor& rows, const at::Tensor& places, Metric metric);

  // The part of something with a row for each query that belongs to the rows, or to a family.
  at::Tensor of_rows(const at::Tensor& all) const { return all.narrow(0, 0, scale * kRows); }
  at::Tensor of_family(const at::Tensor& all, int64_t family) const {
    return all.narrow(0, scale * (kRows + family * kFamilySize), scale * kFamilySize);
  }

  // Drops each query's own row from its neighbours, or else the last one.
  TensorPair among_others(const at::Tensor& distances, const at::Tensor& places) const;

  // What the rows' recall must reach in a trial, for chance not to break the promise.
  static double needed_by_rows(double recall, int64_t k, int64_t scale = 1);

  static double needed_by_family(double recall);
};

// About how many of the rows the mask leaves. On a GPU the host cannot see that, and says all.
double unmasked_rows(const IndexQueries& queries, int64_t rows);

tuning::IndexTimes times_for(const IndexQueries& queries);

// Whether a search that is estimated at `time` should be tried, although an exact one may have to
// follow it. `share` is how much of `exact_time` it may take.
bool is_worth_trying(double time, double exact_time, double share);

}  // namespace torch_knn
