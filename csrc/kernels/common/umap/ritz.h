#pragma once

// The small dense step of the subspace iteration: from a block's moments, the combinations of its
// columns that are nearest to eigenvectors, and the filter to apply next.

#include <cmath>

#include "kernels/common/umap/subspace.h"

namespace torch_knn::umap {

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
    for (int64_t column = 1; column <= wanted && column <= last; ++column) {
      has_converged = has_converged && squared_residual(column) <= tolerance * tolerance;
    }
    if (has_converged) return {1, 0};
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

  // Gram-Schmidt on the coefficients.
  TORCH_KNN_PORTABLE void orthonormalise() {
    for (int64_t column = 0; column < size_; ++column) {
      for (int64_t i = 0; i < size_; ++i) basis(i, column) = i == column ? 1 : 0;
      double square = moment(column, column).gram;
      for (int64_t earlier = 0; earlier < column; ++earlier) {
        double overlap = 0;
        for (int64_t i = 0; i <= earlier; ++i) {
          overlap += basis(i, earlier) * moment(i, column).gram;
        }
        for (int64_t i = 0; i <= earlier; ++i) basis(i, column) -= overlap * basis(i, earlier);
        square -= overlap * overlap;
      }
      const double scale = square > 1e-9 * moment(column, column).gram ? 1 / std::sqrt(square) : 0;
      for (int64_t i = 0; i <= column; ++i) basis(i, column) *= scale;
    }
  }

  TORCH_KNN_PORTABLE void project() {
    for (int64_t i = 0; i < size_; ++i) {
      for (int64_t column = 0; column < size_; ++column) {
        double sum = 0;
        for (int64_t j = 0; j <= column; ++j) sum += moment(i, j).mixed * basis(j, column);
        projected(i, column) = sum;
      }
    }
    // The basis is triangular, so going upwards overwrites nothing that is still needed.
    for (int64_t row = size_ - 1; row >= 0; --row) {
      for (int64_t column = 0; column < size_; ++column) {
        double sum = 0;
        for (int64_t i = 0; i <= row; ++i) sum += basis(i, row) * projected(i, column);
        projected(row, column) = row == column && basis(row, row) == 0 ? kDropped : sum;
      }
    }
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
    for (int64_t i = 0; i < size_; ++i) {
      turn(basis(i, p), basis(i, q));
      turn(projected(i, p), projected(i, q));
    }
    for (int64_t i = 0; i < size_; ++i) turn(projected(p, i), projected(q, i));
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

// An item is a component.
struct SolveRitz {
  struct Total {
    int32_t degree = 0;

    TORCH_KNN_PORTABLE void add(Total other) {
      if (other.degree > degree) degree = other.degree;
    }
  };

  const Moments* moments;
  int64_t columns;
  int64_t wanted;
  double* bases;
  double* scratch;
  Filter* filters;
  int32_t* greatest_degree;

  TORCH_KNN_PORTABLE Total operator()(int64_t component) const {
    const int64_t offset = component * columns * columns;
    const RitzProblem problem(moments + offset, columns, bases + offset, scratch + offset);
    filters[component] = problem.next_filter(wanted);
    return {filters[component].degree};
  }

  TORCH_KNN_PORTABLE void finish(Total total) const { *greatest_degree = total.degree; }
};

}  // namespace torch_knn::umap
