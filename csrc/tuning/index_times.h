#pragma once

// About how many microseconds the ways to search an index take. They are fitted on an H100, and on
// one core with AVX2.

#include <optional>

#include "kernels/common/index/ivf/store.h"
#include "tuning/device_profile.h"

namespace torch_knn::tuning {

// So few queries on a GPU read every list about as quickly as an exact search reads every row.
inline constexpr int64_t kMostStreamedQueries = 8;

class IndexTimes {
 public:
  // Without a GPU, for the CPU.
  IndexTimes(std::optional<DeviceProfile> gpu, int64_t queries, int64_t width)
      : gpu_(gpu), n_(static_cast<double>(queries)), d_(static_cast<double>(width)) {}

  double exact(double rows, int64_t k) const { return scanning(rows) + selection(k); }

  double decoding(ivf::Storage storage, double rows) const;

  // Each query reads `slots_read` of the slots.
  double lists(ivf::Storage storage, int64_t n_lists, int64_t slots, double slots_read,
               int64_t k) const;

  // What the many launches take that measure a shortlist in a live corpus and check it.
  double shortlist() const { return gpu_ ? 320 : 0; }

  // The widths are of the queries' beams.
  double walk(int64_t degree, double mean_width, double widest) const;

 private:
  double scanning(double rows) const;
  double selection(int64_t k) const;

  std::optional<DeviceProfile> gpu_;
  double n_;
  double d_;
};

}  // namespace torch_knn::tuning
