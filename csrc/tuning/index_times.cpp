#include "tuning/index_times.h"

#include <algorithm>
#include <cmath>

#include "kernels/common/index/graph/beam.h"
#include "kernels/common/spatial/tree.h"

namespace torch_knn::tuning {

using ivf::Storage;

double IndexTimes::scanning(double rows) const {
  const bool has_tree = d_ <= kWideSpace;
  if (!gpu_) {
    const double scan = rows * (d_ + 16) * (2.5e-4 + n_ * 3e-5);
    return has_tree && n_ >= 512 ? std::min(scan, rows * 0.3 + n_ * std::exp2(d_) / 2) : scan;
  }
  const double memory = gpu_->memory_slowdown();
  if (n_ <= 6) return 25 + std::sqrt(n_) * rows * d_ * 1.4e-6 * memory;
  // Large searches multiply in int8.
  const double columns = std::max(gpu_->has_mma && n_ >= 1024 ? d_ / 2 + 32 : d_, 64.0);
  const double scan = 110 + rows * (d_ + 16) * 2.6e-6 * memory +
                      std::max(n_, 256.0) * rows * columns * 3.6e-9 * gpu_->scan_slowdown();
  if (!has_tree || n_ < 4096) return scan;
  return std::min(scan,
                  200 + (rows * 1.5e-3 + n_ * std::exp2(d_) * 3e-4) * gpu_->arithmetic_slowdown());
}

double IndexTimes::selection(int64_t k) const {
  return n_ * static_cast<double>(k) * (d_ + 512) *
         (gpu_ ? 2e-6 * gpu_->arithmetic_slowdown() : 1e-3);
}

double IndexTimes::decoding(Storage storage, double rows) const {
  if (storage == Storage::Float32) return 0;
  const bool is_pq = storage == Storage::Pq;
  if (!gpu_) return rows * d_ * (is_pq ? 5e-4 : 3e-4);
  return rows * d_ * (is_pq ? 3.3e-6 : 1e-6) * gpu_->memory_slowdown();
}

double IndexTimes::lists(Storage storage, int64_t n_lists, int64_t slots, double slots_read,
                         int64_t k) const {
  const auto centroids = static_cast<double>(n_lists);
  const double touched = std::min(n_ * slots_read, static_cast<double>(slots));
  if (!gpu_) {
    return decoding(storage, touched) + selection(k) + 60 + n_ * centroids * 0.01 +
           (d_ + 16) * (touched * 2.5e-4 + n_ * (slots_read * 5e-5 + centroids * 1e-4));
  }
  const double memory = gpu_->memory_slowdown();
  // Without the scan, each query reads its lists for itself.
  if (n_ <= kMostStreamedQueries || !gpu_->has_mma) {
    return decoding(storage, touched) + selection(k) + 85 + n_ * slots_read * d_ * 1.4e-6 * memory;
  }
  const bool is_byte = has_byte_levels(storage);
  // The scan looks codewords up again for each tile of queries.
  const double columns = storage == Storage::Pq ? 5 * d_ + 32 : is_byte ? d_ / 2 + 96 : d_ + 64;
  const double bytes = storage == Storage::Float32 ? 4 : storage == Storage::Float16 ? 2 : 1;
  const double choice = centroids * ((d_ + 32) * 1.8e-8 + 1.2e-5);
  return selection(k) + 200 + touched * d_ * bytes * 4.5e-7 * memory +
         n_ * (slots_read * columns * 9e-9 + choice) * gpu_->arithmetic_slowdown();
}

double IndexTimes::walk(int64_t degree, double mean_width, double widest) const {
  const auto rows = [&](double width) {
    return (width + 8) * static_cast<double>(degree) * graph::kRowsPerPlace / 32;
  };
  if (!gpu_) return 30 + n_ * rows(mean_width) * (d_ + 128) * 4e-4;
  // One warp takes a query, however few there are.
  return 60 + std::max(n_ * rows(mean_width) * gpu_->memory_slowdown(), 1700 * rows(widest)) *
                  (d_ + 32) * 1.5e-6;
}

}  // namespace torch_knn::tuning
