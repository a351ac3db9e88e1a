#pragma once

// How strongly a row holds each of its neighbours: exp(-sharpness * (distance - rho)), at most 1.
// The sharpness, UMAP's 1 / sigma, makes a row's memberships sum to log2(k + 1).

#include <cmath>

#include "kernels/common/portable.h"

namespace torch_knn::umap {

// One row of distances. Those that are not finite are padding.
template <class T>
class Neighborhood {
 public:
  TORCH_KNN_PORTABLE Neighborhood(const T* distances, int64_t k, double local_connectivity)
      : distances_(distances), k_(k) {
    // rho is the positive distance of rank `local_connectivity`, where rank 0 stands for 0.
    double rank = 0;
    for (int64_t column = 0; column < k && rank < local_connectivity; ++column) {
      if (!is_present(column) || distances[column] <= 0) continue;
      rank += 1;
      lower_ = upper_;
      upper_ = column;
    }
    upper_share_ = rank > local_connectivity ? 1 - (rank - local_connectivity) : 1;
    if (upper_ >= 0) rho_ += upper_share_ * distances[upper_];
    if (lower_ >= 0) rho_ += (1 - upper_share_) * distances[lower_];
  }

  TORCH_KNN_PORTABLE bool is_present(int64_t column) const {
    return std::isfinite(distances_[column]);
  }

  // The derivative of rho in one distance.
  TORCH_KNN_PORTABLE double rho_share(int64_t column) const {
    if (column == upper_) return upper_share_;
    return column == lower_ ? 1 - upper_share_ : 0;
  }

  // How far a distance lies beyond rho; 0 for padding.
  TORCH_KNN_PORTABLE double excess(int64_t column) const {
    return is_present(column) && distances_[column] > rho_ ? distances_[column] - rho_ : 0;
  }

  struct Scale {
    double sharpness;
    // Where sigma has its least value, its derivative in each distance; otherwise 0.
    double floor_share;
  };

  TORCH_KNN_PORTABLE Scale solve() const {
    double present = 0;
    double beyond = 0;
    double total = 0;
    for (int64_t column = 0; column < k_; ++column) {
      if (!is_present(column)) continue;
      present += 1;
      beyond += excess(column) > 0 ? 1 : 0;
      total += distances_[column] > 0 ? distances_[column] : 0;
    }
    // What the neighbours beyond rho must add to those within it, which count 1 each.
    const double wanted = std::log2(static_cast<double>(k_ + 1)) - (present - beyond);
    if (beyond == 0 || beyond <= wanted) return {0, 0};
    // The mean counts the row's own distance of 0.
    const double floor_share = kLeastSigmaToMean / (present + 1);
    const Scale sharpest = {1 / (floor_share * total), floor_share};
    if (wanted <= 0) return sharpest;

    // The logarithm of the sum is convex, so Newton's steps from 0 rise to the root.
    double sharpness = 0;
    for (int step = 0; step < kMaxSteps; ++step) {
      double sum = 0;
      double slope = 0;
      for (int64_t column = 0; column < k_; ++column) {
        const double z = excess(column);
        const double membership = z > 0 ? std::exp(-sharpness * z) : 0;
        sum += membership;
        slope += membership * z;
      }
      const double change = std::log(sum / wanted) * sum / slope;
      sharpness += change;
      if (!(sharpness < sharpest.sharpness)) return sharpest;
      // The error that is left is about the square of this.
      if (change < 1e-8 * sharpness) break;
    }
    return {sharpness, 0};
  }

 private:
  static constexpr double kLeastSigmaToMean = 1e-3;
  static constexpr int kMaxSteps = 64;

  const T* distances_;
  int64_t k_;
  int64_t lower_ = -1;
  int64_t upper_ = -1;
  double upper_share_ = 1;
  double rho_ = 0;
};

// An item is a row.
template <class T>
struct Memberships {
  const T* distances;
  int64_t k;
  double local_connectivity;
  T* memberships;
  T* rho_shares;
  double* sharpness;
  double* floor_shares;

  TORCH_KNN_PORTABLE void operator()(int64_t row) const {
    const Neighborhood<T> near(distances + row * k, k, local_connectivity);
    const auto scale = near.solve();
    sharpness[row] = scale.sharpness;
    floor_shares[row] = scale.floor_share;
    for (int64_t column = 0; column < k; ++column) {
      const double z = near.excess(column);
      const double membership = z > 0 ? std::exp(-scale.sharpness * z) : 1;
      memberships[row * k + column] = near.is_present(column) ? static_cast<T>(membership) : 0;
      rho_shares[row * k + column] = static_cast<T>(near.rho_share(column));
    }
  }
};

// The gradient of the distances from that of the memberships. An item is a row.
template <class T>
struct MembershipGradient {
  const T* upstream;
  const T* distances;
  int64_t k;
  double local_connectivity;
  T* gradient;

  TORCH_KNN_PORTABLE void operator()(int64_t row) const {
    const Neighborhood<T> near(distances + row * k, k, local_connectivity);
    const auto scale = near.solve();
    double on_sharpness = 0;
    double slope = 0;
    for (int64_t column = 0; column < k; ++column) {
      const double z = near.excess(column);
      if (z == 0) continue;
      const double term = std::exp(-scale.sharpness * z) * z;
      on_sharpness -= upstream[row * k + column] * term;
      slope += term;
    }
    // A solved sharpness moves to keep the sum; the sharpest one follows the mean distance.
    const double offset = scale.floor_share == 0 && slope > 0 ? on_sharpness / slope : 0;
    const double on_each = -on_sharpness * scale.sharpness * scale.floor_share * scale.sharpness;
    const auto on_excess = [&](int64_t column) {
      const double z = near.excess(column);
      return z == 0 ? 0
                    : -scale.sharpness * std::exp(-scale.sharpness * z) *
                          (upstream[row * k + column] + offset);
    };
    double on_rho = 0;
    for (int64_t column = 0; column < k; ++column) on_rho -= on_excess(column);
    for (int64_t column = 0; column < k; ++column) {
      const bool counts = near.is_present(column) && distances[row * k + column] > 0;
      gradient[row * k + column] = static_cast<T>(
          counts ? on_excess(column) + on_rho * near.rho_share(column) + on_each : 0);
    }
  }
};

}  // namespace torch_knn::umap
