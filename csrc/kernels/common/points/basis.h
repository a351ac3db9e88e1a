#pragma once

// Vectors in space, and the search for a lattice's shortest basis.

#include <cmath>
#include <cstdint>

#include "kernels/common/portable.h"

namespace torch_knn {

inline constexpr int kSpace = 3;

struct Vector3 {
  double values[kSpace];

  TORCH_KNN_PORTABLE double operator[](int axis) const { return values[axis]; }

  TORCH_KNN_PORTABLE Vector3 operator+(const Vector3& other) const {
    return {{values[0] + other[0], values[1] + other[1], values[2] + other[2]}};
  }

  TORCH_KNN_PORTABLE Vector3 operator-(const Vector3& other) const {
    return {{values[0] - other[0], values[1] - other[1], values[2] - other[2]}};
  }

  TORCH_KNN_PORTABLE Vector3 operator*(double factor) const {
    return {{values[0] * factor, values[1] * factor, values[2] * factor}};
  }

  TORCH_KNN_PORTABLE double dot(const Vector3& other) const {
    return values[0] * other[0] + values[1] * other[1] + values[2] * other[2];
  }

  TORCH_KNN_PORTABLE Vector3 cross(const Vector3& other) const {
    return {{values[1] * other[2] - values[2] * other[1],
             values[2] * other[0] - values[0] * other[2],
             values[0] * other[1] - values[1] * other[0]}};
  }

  TORCH_KNN_PORTABLE double length() const { return std::sqrt(dot(*this)); }

  TORCH_KNN_PORTABLE bool is_finite() const {
    return std::isfinite(values[0]) && std::isfinite(values[1]) && std::isfinite(values[2]);
  }

  TORCH_KNN_PORTABLE Vector3 absolute() const {
    return {{std::abs(values[0]), std::abs(values[1]), std::abs(values[2])}};
  }

  // Missing columns are 0.
  template <class T>
  TORCH_KNN_PORTABLE static Vector3 of(const T* row, int width) {
    return {{row[0], width > 1 ? row[1] : 0.0, width > 2 ? row[2] : 0.0}};
  }
};

// The same lattice has many cells, and a skewed one cuts space into long, thin bins. This makes a
// cell's vectors short, and so nearly orthogonal. Zero vectors stand for open axes, and stay zero.
class ReducedBasis {
 public:
  TORCH_KNN_PORTABLE explicit ReducedBasis(const Vector3 (&cell)[kSpace]) {
    for (int axis = 0; axis < kSpace; ++axis) {
      vectors_[axis] = cell[axis];
      multiples_[axis].values[axis] = cell[axis].dot(cell[axis]) > 0 ? 1 : 0;
    }
    // Any basis gives the same pairs, so this may stop early.
    bool has_changed = true;
    for (int round = 0; has_changed && round < 64; ++round) {
      has_changed = false;
      for (int axis = 0; axis < kSpace; ++axis) has_changed = shorten(axis) || has_changed;
    }
  }

  TORCH_KNN_PORTABLE Vector3 vector(int axis) const { return vectors_[axis]; }

  // How many of each given vector add up to that one.
  TORCH_KNN_PORTABLE Vector3 multiples(int axis) const { return multiples_[axis]; }

 private:
  TORCH_KNN_PORTABLE bool shorten(int axis) {
    const auto nearest_multiple = [&](int other) {
      const double square = vectors_[other].dot(vectors_[other]);
      return square > 0 ? std::round(vectors_[axis].dot(vectors_[other]) / square) : 0.0;
    };
    if (try_subtracting(axis, nearest_multiple((axis + 1) % kSpace), 0) ||
        try_subtracting(axis, 0, nearest_multiple((axis + 2) % kSpace))) {
      return true;
    }
    // Three vectors may lie nearly in a plane, though no two of them shorten each other.
    return try_subtracting(axis, 1, 1) || try_subtracting(axis, 1, -1) ||
           try_subtracting(axis, -1, 1) || try_subtracting(axis, -1, -1);
  }

  TORCH_KNN_PORTABLE bool try_subtracting(int axis, double of_next, double of_last) {
    const int next = (axis + 1) % kSpace;
    const int last = (axis + 2) % kSpace;
    const Vector3 rest = vectors_[axis] - vectors_[next] * of_next - vectors_[last] * of_last;
    if (!(rest.dot(rest) < 0.99 * vectors_[axis].dot(vectors_[axis]))) return false;
    vectors_[axis] = rest;
    multiples_[axis] = multiples_[axis] - multiples_[next] * of_next - multiples_[last] * of_last;
    return true;
  }

  Vector3 vectors_[kSpace] = {};
  Vector3 multiples_[kSpace] = {};
};

}  // namespace torch_knn
