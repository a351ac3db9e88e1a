#pragma once

// One epoch of a layout on the unit sphere or the hyperboloid. A point has one coordinate more than
// the surface has dimensions, and the last is its height. Forces act along geodesics.

#include "kernels/common/umap/epoch.h"

namespace torch_knn::umap {

// In float64, since far out on the hyperboloid a distance is a difference of large numbers. An item
// is a vertex.
struct CurvedEpoch : Epoch {
  static constexpr double kMaxStep = 0.5;
  // On the hyperboloid, clusters would drift outward for ever.
  static constexpr double kMaxCoordinate = 500;

  double curvature;  // 1 or -1.
  const double* from;
  double* to;       // On entry, the positions of the epoch before `from`.
  double* scratch;  // Shaped as the positions.

  TORCH_KNN_PORTABLE double dot(const double* first, const double* second) const {
    double sum = curvature * first[width] * second[width];
    for (int64_t i = 0; i < width; ++i) sum += first[i] * second[i];
    return sum;
  }

  struct Geodesic {
    double cosine;  // Or cosh, of its length.
    double sine;
    float length;
  };

  TORCH_KNN_PORTABLE Geodesic between(const double* own, const double* other) const {
    const double cosine = curvature * dot(own, other);
    const double square = curvature * (1 - cosine * cosine);
    const double sine = square > 0 ? std::sqrt(square) : 0;
    const auto rough = static_cast<float>(sine);
    return {cosine, sine,
            curvature > 0 ? std::atan2(rough, static_cast<float>(cosine)) : std::asinh(rough)};
  }

  // Adds a tangent of this size that points toward the other.
  TORCH_KNN_PORTABLE void add_toward(const double* own, const double* other, Geodesic path,
                                     double size, double* sum) const {
    if (path.sine == 0) return;
    const double share = size / path.sine;
    for (int64_t i = 0; i <= width; ++i) sum[i] += share * (other[i] - path.cosine * own[i]);
  }

  // Moves along a tangent, and takes back what rounding has added.
  TORCH_KNN_PORTABLE void move(const double* own, const double* step, double* next) const {
    const double size = std::sqrt(dot(step, step));
    const double length = size < kMaxStep ? size : kMaxStep;
    const double ahead = (curvature > 0 ? std::sin(length) : std::sinh(length)) / size;
    const double kept = curvature > 0 ? std::cos(length) : std::cosh(length);
    const bool moves = size > 0 && std::isfinite(size);
    double square = 0;
    for (int64_t i = 0; i <= width; ++i) {
      next[i] = moves ? kept * own[i] + ahead * step[i] : own[i];
      square += i < width || curvature > 0 ? next[i] * next[i] : 0;
    }
    const double norm = std::sqrt(square);
    const double scale = curvature > 0 ? 1 / norm : std::fmin(1.0, kMaxCoordinate / norm);
    for (int64_t i = 0; i <= width; ++i) next[i] *= scale;
    if (curvature < 0) next[width] = std::sqrt(1 + scale * scale * square);
  }

  TORCH_KNN_PORTABLE void operator()(int64_t vertex) const {
    const double* own = from + vertex * (width + 1);
    double* next = to + vertex * (width + 1);
    double* force = scratch + vertex * (width + 1);
    for (int64_t i = 0; i <= width; ++i) force[i] = 0;
    RandomStream random(key, vertex);
    float stiffness = 0;
    for_each_due(vertex, [&](Link link) {
      const double* neighbor = from + link.vertex * (width + 1);
      const Geodesic edge = between(own, neighbor);
      const float pull = 2 * forces.pull(edge.length * edge.length);
      stiffness += pull;
      add_toward(own, neighbor, edge, pull * edge.length, force);
      for (int64_t sample = 0; sample < forces.negatives; ++sample) {
        const double* other = from + random.other_than(vertex, graph.vertices) * (width + 1);
        const Geodesic path = between(own, other);
        const float push = forces.push(path.length * path.length) * path.length;
        add_toward(own, other, path, -bounded(push, kMaxPush), force);
      }
    });
    for (int64_t i = 0; i <= width; ++i) force[i] *= rate / (1 + rate * stiffness);
    const Geodesic back = between(own, next);
    add_toward(own, next, back, -momentum * bounded(back.length, kMaxCarried), force);
    move(own, force, next);
  }
};

}  // namespace torch_knn::umap
