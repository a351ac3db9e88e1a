#pragma once

// The small dense step of the subspace iteration: from a block's moments, the combinations of its
// columns that are nearest to eigenvectors, and the filter to apply next.

#include <cmath>

#include "kernels/common/umap/subspace.h"

namespace torch_knn::umap {

// The members of a team share out the rows or the columns of each step, and all take the same
// turns.
template <class Team>
class RitzProblem {
 public:
  // `basis` gets the combinations as its columns. `projected` is scratch of the same size.
  TORCH_KNN_PORTABLE RitzProblem(const Moments* moments, int64_t size, double* basis,
                                 double* projected)
      : moments_(moments), size_(size), basis_(basis), projected_(projected) {
    orthonormalise();
    project();
    for (int sweep = 0; sweep < kMaxSweeps; ++sweep) {
      if (!rotate_all()) break;
    }
    sort();
  }

  // Of degree 0 if the first `wanted` columns after the constant one have converged.
  TORCH_KNN_PORTABLE Filter next_filter(int64_t wanted) const {
    int64_t last = size_ - 1;
    while (last > 0 && value(last) == kDropped) --last;
    const double tolerance = kRelativeResidual * value(last) + kLeastResidual;
    bool has_converged = true;
    for (int64_t column = 1 + Team::rank(); column <= wanted && column <= last;
         column += Team::kSize) {
      has_converged = has_converged && squared_residual(column) <= tolerance * tolerance;
    }
    if (Team::all(has_converged)) return {1, 0};
    const double cutoff = std::fmin(std::fmax(value(last), kLeastCutoff), kGreatestCutoff);
    const double growth_per_step = std::acosh((2 + cutoff) / (2 - cutoff));
    return {static_cast<float>(cutoff), static_cast<int32_t>(kLogGrowth / growth_per_step)};
  }

 private:
  static constexpr int kMaxSweeps = 30;
  // The value of a column that depends on earlier ones: beyond every eigenvalue.
  static constexpr double kDropped = 4;
  static constexpr double kRelativeResidual = 3e-3;
  static constexpr double kLeastResidual = 2e-6;
  // One filter grows a column about a thousandfold at most, which float32 can take. These cutoffs
  // keep its degree within [1, 540].
  static constexpr double kLogGrowth = 7.6;
  static constexpr double kLeastCutoff = 1e-4;
  static constexpr double kGreatestCutoff = 1.99;

  TORCH_KNN_PORTABLE const Moments& moment(int64_t i, int64_t j) const {
    return moments_[i * size_ + j];
  }
  TORCH_KNN_PORTABLE double& basis(int64_t i, int64_t j) const { return basis_[i * size_ + j]; }
  TORCH_KNN_PORTABLE double& projected(int64_t i, int64_t j) const {
    return projected_[i * size_ + j];
  }
  TORCH_KNN_PORTABLE double value(int64_t column) const { return projected(column, column); }

  // Gram-Schmidt on the coefficients. A column's overlaps with earlier ones pass through the
  // scratch.
  TORCH_KNN_PORTABLE void orthonormalise() {
    double* overlaps = projected_;
    for (int64_t column = 0; column < size_; ++column) {
      for (int64_t earlier = Team::rank(); earlier < column; earlier += Team::kSize) {
        double overlap = 0;
        for (int64_t i = 0; i <= earlier; ++i) {
          overlap += basis(i, earlier) * moment(i, column).gram;
        }
        overlaps[earlier] = overlap;
      }
      Team::sync();
      double square = moment(column, column).gram;
      for (int64_t earlier = 0; earlier < column; ++earlier) {
        square -= overlaps[earlier] * overlaps[earlier];
      }
      const double scale = square > 1e-9 * moment(column, column).gram ? 1 / std::sqrt(square) : 0;
      for (int64_t i = Team::rank(); i < size_; i += Team::kSize) {
        double entry = i == column ? 1 : 0;
        for (int64_t earlier = i; earlier < column; ++earlier) {
          entry -= overlaps[earlier] * basis(i, earlier);
        }
        basis(i, column) = entry * scale;
      }
      Team::sync();
    }
  }

  TORCH_KNN_PORTABLE void project() {
    for (int64_t column = Team::rank(); column < size_; column += Team::kSize) {
      for (int64_t i = 0; i < size_; ++i) {
        double sum = 0;
        for (int64_t j = 0; j <= column; ++j) sum += moment(i, j).mixed * basis(j, column);
        projected(i, column) = sum;
      }
      // The basis is triangular, so going upwards overwrites nothing that is still needed.
      for (int64_t row = size_ - 1; row >= 0; --row) {
        double sum = 0;
        for (int64_t i = 0; i <= row; ++i) sum += basis(i, row) * projected(i, column);
        projected(row, column) = row == column && basis(row, row) == 0 ? kDropped : sum;
      }
    }
    Team::sync();
  }

  // A sweep of Jacobi's method, which leaves the constant column alone. Returns whether it acted.
  TORCH_KNN_PORTABLE bool rotate_all() {
    bool has_rotated = false;
    for (int64_t p = 1; p < size_; ++p) {
      for (int64_t q = p + 1; q < size_; ++q) {
        const double coupling = projected(p, q);
        if (!(std::abs(coupling) > 1e-5 * (std::abs(value(p)) + std::abs(value(q))))) continue;
        const double ratio = (value(q) - value(p)) / (2 * coupling);
        const double tangent =
            std::copysign(1.0, ratio) / (std::abs(ratio) + std::sqrt(1 + ratio * ratio));
        const double cosine = 1 / std::sqrt(1 + tangent * tangent);
        rotate(p, q, cosine, tangent * cosine);
        has_rotated = true;
      }
    }
    return has_rotated;
  }

  TORCH_KNN_PORTABLE void rotate(int64_t p, int64_t q, double cosine, double sine) {
    const auto turn = [&](double& first, double& second) {
      const double x = first;
      const double y = second;
      first = cosine * x - sine * y;
      second = sine * x + cosine * y;
    };
    // All must have read the entries that decided on this rotation.
    Team::sync();
    for (int64_t i = Team::rank(); i < size_; i += Team::kSize) {
      turn(basis(i, p), basis(i, q));
      turn(projected(i, p), projected(i, q));
    }
    Team::sync();
    for (int64_t i = Team::rank(); i < size_; i += Team::kSize) {
      turn(projected(p, i), projected(q, i));
    }
    Team::sync();
  }

  TORCH_KNN_PORTABLE void sort() {
    for (int64_t p = 1; p < size_; ++p) {
      int64_t least = p;
      for (int64_t q = p + 1; q < size_; ++q) least = value(q) < value(least) ? q : least;
      if (least != p) rotate(p, least, 0, 1);
    }
  }

  TORCH_KNN_PORTABLE double squared_residual(int64_t column) const {
    double square = 0;
    for (int64_t i = 0; i < size_; ++i) {
      for (int64_t j = 0; j < size_; ++j) {
        square += basis(i, column) * moment(i, j).image * basis(j, column);
      }
    }
    return square - value(column) * value(column);
  }

  const Moments* moments_;
  int64_t size_;
  double* basis_;
  double* projected_;
};

// In these two, an item is a component.

struct SolveRitz {
  const Moments* moments;
  int64_t columns;
  int64_t wanted;
  double* bases;
  double* scratch;
  Filter* filters;

  template <class Team>
  TORCH_KNN_PORTABLE void operator()(int64_t component, Team team) const {
    const int64_t offset = component * columns * columns;
    const RitzProblem<Team> problem(moments + offset, columns, bases + offset, scratch + offset);
    const Filter filter = problem.next_filter(wanted);
    if (team.rank() == 0) filters[component] = filter;
  }
};

struct GreatestDegree {
  struct Total {
    int32_t degree = 0;

    TORCH_KNN_PORTABLE void add(Total other) {
      if (other.degree > degree) degree = other.degree;
    }
  };

  const Filter* filters;
  int32_t* result;

  TORCH_KNN_PORTABLE Total operator()(int64_t component) const {
    return {filters[component].degree};
  }

  TORCH_KNN_PORTABLE void finish(Total total) const { *result = total.degree; }
};

}  // namespace torch_knn::umap
