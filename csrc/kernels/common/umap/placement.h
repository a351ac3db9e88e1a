#pragma once

// Gives each component a cell of its own, and scales its eigenvectors into that. In the plane,
// cells are squares whose areas are powers of four; laid along a Z-curve from the largest, they
// tile it.

#include <cmath>
#include <cstring>

#include "kernels/common/atomics.h"
#include "kernels/common/umap/subspace.h"

namespace torch_knn::umap {

// The dense step takes time in the cube of the axes, on one team, and later eigenvectors add
// little to a start. Axes past these start nearly flat, and the layout opens them.
inline constexpr int64_t kMaxSolvedAxes = 64;

// An item is a component.
struct CellAreas {
  Components components;
  int64_t width;
  int64_t* areas;

  TORCH_KNN_PORTABLE void operator()(int64_t component) const {
    int64_t area = 1;
    while (area < components.size(component)) area *= 4;
    areas[component] = width == 1 ? components.size(component) : area;
  }
};

// How far each eigenvector reaches above and below 0, as [component, axis, side]. The bits of such
// floats order as they do. An item is a coordinate.
struct MeasureReach {
  Subspace space;
  int64_t width;
  const float* block;
  int32_t* reaches;  // Zeros.

  TORCH_KNN_PORTABLE void operator()(int64_t item) const {
    const int64_t vertex = item / width;
    const int64_t axis = item % width;
    if (!space.takes_part(vertex) || 1 + axis >= space.columns) return;
    const float value = block[vertex * space.columns + 1 + axis];
    const float size = std::abs(value);
    int32_t bits = 0;
    std::memcpy(&bits, &size, sizeof(bits));
    raise_atomically(
        reaches + 2 * (space.components.of_vertex[vertex] * width + axis) + (value < 0 ? 1 : 0),
        bits);
  }
};

// An item is a coordinate.
struct PlaceVertices {
  static constexpr double kExtent = 11;
  // Parts vertices that the eigenvectors do not tell apart.
  static constexpr float kJitter = 2e-5F;
  static constexpr float kUnsolvedExtent = 1e-2F;

  Subspace space;
  int64_t width;
  const float* block;
  const float* reaches;
  const int64_t* running_areas;
  uint64_t key;
  float* positions;

  TORCH_KNN_PORTABLE int64_t area_before(int64_t component) const {
    return component > 0 ? running_areas[component - 1] : 0;
  }

  TORCH_KNN_PORTABLE double side_of(int64_t area) const {
    return width == 1 ? static_cast<double>(area) : std::sqrt(static_cast<double>(area));
  }

  TORCH_KNN_PORTABLE double cell_side(int64_t component) const {
    return component < space.components.count
               ? side_of(running_areas[component] - area_before(component))
               : 0;
  }

  TORCH_KNN_PORTABLE double cell_corner(int64_t component, int64_t axis) const {
    const auto offset = static_cast<uint64_t>(area_before(component));
    if (width == 1) return static_cast<double>(offset);
    uint64_t corner = 0;
    for (uint64_t bit = 0; bit < 32; ++bit) {
      corner |= ((offset >> (2 * bit + static_cast<uint64_t>(axis))) & 1U) << bit;
    }
    return static_cast<double>(corner);
  }

  // Within about [-1, 1]; random where the component has no such eigenvector.
  TORCH_KNN_PORTABLE float within_cell(int64_t item) const {
    const int64_t vertex = item / width;
    const int64_t axis = item % width;
    const float noise = RandomStream(key, item).centred();
    if (axis >= kMaxSolvedAxes) return kUnsolvedExtent * noise;
    if (!space.takes_part(vertex)) return noise;
    const float* reach = reaches + 2 * (space.components.of_vertex[vertex] * width + axis);
    if (reach[0] + reach[1] == 0) return noise;
    const float value = block[vertex * space.columns + 1 + axis];
    return 2 * (value + reach[1]) / (reach[0] + reach[1]) - 1 + kJitter * noise;
  }

  TORCH_KNN_PORTABLE void operator()(int64_t item) const {
    const int64_t component = space.components.of_vertex[item / width];
    const int64_t axis = item % width;
    const double side = cell_side(component);
    const double whole = side_of(running_areas[space.components.count - 1]);
    // A component fills half of its cell. The largest takes more, or small ones would lie far out.
    const double filled = component == 0 ? 0.9 * side - 0.4 * cell_side(1) : side / 2;
    const double centre = axis < 2 ? cell_corner(component, axis) + (side - whole) / 2 : 0;
    positions[item] =
        static_cast<float>((centre + within_cell(item) * filled / 2) * kExtent / whole);
  }
};

}  // namespace torch_knn::umap
