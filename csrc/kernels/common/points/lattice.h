#pragma once

// The geometry of one system of atoms: its periodic cell, and the bins that cut its space.

#include <cmath>

#include "kernels/common/atomics.h"
#include "kernels/common/bits.h"
#include "kernels/common/items.h"
#include "kernels/common/points/basis.h"

namespace torch_knn {

inline constexpr int64_t kMaxImages = 1'000'000;
inline constexpr int64_t kMaxCellsAway = 1'000'000;

// A fault in the values of the input. Kernels keep the greatest code, which is that of the gravest
// kind at its first place.
struct PairFault {
  enum Kind : uint8_t {
    None,
    FarPosition,
    AtomInNoSystem,
    NonFinitePosition,
    ThinCell,
    SingularCell,
    NonFiniteCell,
    Offsets
  };

  Kind kind;
  uint32_t place;

  TORCH_KNN_PORTABLE static PairFault of(int64_t code) {
    const auto bits = static_cast<uint64_t>(code);
    return {static_cast<Kind>(bits >> 32U), ~static_cast<uint32_t>(bits)};
  }

  TORCH_KNN_PORTABLE static void raise(int64_t* code, Kind kind, int64_t place) {
    const uint64_t bits = uint64_t{kind} << 32U | ~static_cast<uint32_t>(place);
    raise_atomically(code, static_cast<int64_t>(bits));
  }
};

// How many of each of the given cell's vectors.
struct Shift {
  int32_t cells[kSpace];
};

// Numbers the shifts that an atom can reach. A number is linear in its shift, so the opposite shift
// has the opposite number. Numbers order shifts axis by axis.
class ImageNumbers {
 public:
  // Returns whether shifts up to these fit.
  TORCH_KNN_PORTABLE bool cover(const Vector3& greatest) {
    uint32_t place = 0;
    for (int axis = kSpace - 1; axis >= 0; --axis) {
      uint32_t bits = 0;
      while (place + bits <= kMaxBits && 2 * greatest[axis] >= (1U << bits)) ++bits;
      if (place + bits > kMaxBits) return false;
      digits_[axis] = {place, (1U << bits) - 1};
      bias_ += (1U << bits) / 2 << place;
      place += bits;
    }
    return true;
  }

  TORCH_KNN_PORTABLE int32_t number_of(const Vector3& shift) const {
    double number = 0;
    for (int axis = 0; axis < kSpace; ++axis) number += shift[axis] * (1U << digits_[axis].place);
    return static_cast<int32_t>(number);
  }

  TORCH_KNN_PORTABLE Shift shift_of(int32_t number) const {
    const uint32_t biased = static_cast<uint32_t>(number) + bias_;
    Shift shift = {};
    for (int axis = 0; axis < kSpace; ++axis) {
      const auto [place, mask] = digits_[axis];
      shift.cells[axis] = static_cast<int32_t>((biased >> place & mask) - (mask + 1) / 2);
    }
    return shift;
  }

 private:
  static constexpr uint32_t kMaxBits = 30;

  struct Digit {
    uint32_t place;
    uint32_t mask;
  };

  Digit digits_[kSpace] = {};
  uint32_t bias_ = 0;  // Makes every digit positive.
};

// Its axes are those of the reduced basis.
struct Lattice {
  // In bins. It covers every rounding error of a coordinate.
  static constexpr double kMargin = 0x1p-8;

  Vector3 cell[kSpace];       // As given; zero for an open axis.
  Vector3 multiples[kSpace];  // An axis's vector, as a shift.
  Vector3 to_bins[kSpace];    // A position's product with one is its coordinate, in bins.
  double reach[kSpace];       // The cutoff, in bins.
  float inverse_reach[kSpace];
  int32_t bins[kSpace];  // Across the cell; 0 for an open axis, whose bins never end.
  ImageNumbers images;
  int32_t image_steps[kSpace];  // The number of each axis's vector.
  bool is_orthogonal;

  TORCH_KNN_PORTABLE bool is_periodic() const { return bins[0] + bins[1] + bins[2] > 0; }

  TORCH_KNN_PORTABLE Vector3 offset_of(const Shift& shift) const {
    return cell[0] * shift.cells[0] + cell[1] * shift.cells[1] + cell[2] * shift.cells[2];
  }

  TORCH_KNN_PORTABLE Vector3 offset_of(int32_t image) const {
    return image == 0 ? Vector3{} : offset_of(images.shift_of(image));
  }

  // Far out, a double cannot resolve the margin. There bins widen, as the steps between doubles do.
  TORCH_KNN_PORTABLE double coordinate(int axis, const Vector3& position) const {
    constexpr double kFar = 0x1p43;
    const double plain = to_bins[axis].dot(position);
    if (std::abs(plain) <= kFar) return plain;
    const auto steps = static_cast<double>(bits_of(std::abs(plain)) - bits_of(kFar));
    return std::copysign(kFar + steps * 0x1p-20, plain);
  }
};

// An item is a system.
template <class T>
struct MakeLattices {
  Partition systems;  // Its offsets are not checked yet.
  int width;
  double cutoff;
  const T* cells;  // Null if no axis is periodic.
  int64_t cell_stride;
  const bool* periodic;  // Null if a cell's axes all are.
  int64_t periodic_stride;
  Lattice* lattices;
  int64_t* fault;

  TORCH_KNN_PORTABLE void operator()(int64_t system) const {
    if (systems.ptr) {
      const int64_t begin = systems.ptr[system];
      const int64_t end = systems.ptr[system + 1];
      if (begin < 0 || end < begin || end > systems.max_size) {
        PairFault::raise(fault, PairFault::Offsets, system);
      }
    }
    Lattice lattice = {};
    const PairFault::Kind kind = make(system, lattice);
    // A batch of a fixed size may be padded with empty systems, whose cells are zero.
    if (kind != PairFault::None && systems.span(system).size > 0) {
      PairFault::raise(fault, kind, system);
    }
    lattices[system] = lattice;
  }

 private:
  static constexpr double kMaxBins = 0x1p20;
  // Dependent vectors that were rounded to float32 stay below this.
  static constexpr double kLeastVolumeShare = 1e-6;

  // Grows an orthonormal basis.
  struct Basis {
    Vector3 units[kSpace] = {};
    int size = 0;

    TORCH_KNN_PORTABLE Vector3 rest_of(Vector3 vector) const {
      for (int i = 0; i < size; ++i) vector = vector - units[i] * units[i].dot(vector);
      return vector;
    }

    TORCH_KNN_PORTABLE Vector3 add(const Vector3& rest) {
      return units[size++] = rest * (1 / rest.length());
    }

    TORCH_KNN_PORTABLE Vector3 add_normal() {
      Vector3 longest = {};
      for (int axis = 0; axis < kSpace; ++axis) {
        Vector3 unit = {};
        unit.values[axis] = 1;
        const Vector3 rest = rest_of(unit);
        if (rest.dot(rest) > longest.dot(longest)) longest = rest;
      }
      return add(longest);
    }
  };

  TORCH_KNN_PORTABLE bool repeats(int64_t system, int axis) const {
    return cells && axis < width && (!periodic || periodic[system * periodic_stride + axis]);
  }

  // The cell's vector for an open axis is often zero, so a normal stands in for it.
  TORCH_KNN_PORTABLE PairFault::Kind complete(int64_t system, Lattice& lattice,
                                              Vector3 (&edges)[kSpace]) const {
    Basis basis;
    for (int axis = width; axis < kSpace; ++axis) {
      Vector3 unused = {};
      unused.values[axis] = 1;
      edges[axis] = basis.add(unused);
    }
    double volume_share = 1;
    for (int axis = 0; axis < width; ++axis) {
      if (!repeats(system, axis)) continue;
      edges[axis] = Vector3::of(cells + system * cell_stride + int64_t{axis} * width, width);
      if (!edges[axis].is_finite()) return PairFault::NonFiniteCell;
      lattice.cell[axis] = edges[axis];
      const Vector3 rest = basis.rest_of(edges[axis]);
      volume_share *= rest.length() / edges[axis].length();
      if (!(volume_share > kLeastVolumeShare)) return PairFault::SingularCell;
      basis.add(rest);
    }
    const ReducedBasis reduced(lattice.cell);
    for (int axis = 0; axis < width; ++axis) {
      lattice.multiples[axis] = reduced.multiples(axis);
      edges[axis] = repeats(system, axis) ? reduced.vector(axis) : basis.add_normal();
    }
    return PairFault::None;
  }

  TORCH_KNN_PORTABLE PairFault::Kind make(int64_t system, Lattice& lattice) const {
    Vector3 edges[kSpace] = {};
    if (const auto kind = complete(system, lattice, edges); kind != PairFault::None) return kind;
    const double volume = edges[0].dot(edges[1].cross(edges[2]));
    const double r = std::fmin(std::fmax(cutoff, 1e-150), 1e300);
    Vector3 normals[kSpace] = {};
    double heights[kSpace] = {};
    double least_open_width = 0;
    for (int axis = 0; axis < width; ++axis) {
      const Vector3 face = edges[(axis + 1) % kSpace].cross(edges[(axis + 2) % kSpace]);
      heights[axis] = std::abs(volume) / face.length();
      normals[axis] = face * (heights[axis] / volume);
      if (!normals[axis].is_finite()) return PairFault::SingularCell;
      if (repeats(system, axis)) {
        least_open_width = std::fmax(least_open_width, heights[axis] / kMaxBins);
      }
    }
    double images = 1;
    Vector3 greatest_shift = {};
    for (int axis = 0; axis < width; ++axis) {
      // The bins along the first axis are read as one run, so finer ones cost nothing there.
      double bin_width = axis == 0 ? r / 4 : r;
      if (repeats(system, axis)) {
        const double cells_away = std::ceil(r / heights[axis] + 0.01);
        images *= 2 * cells_away + 1;
        if (images > kMaxImages) return PairFault::ThinCell;
        greatest_shift = greatest_shift + lattice.multiples[axis].absolute() * cells_away;
        lattice.bins[axis] =
            static_cast<int32_t>(std::fmin(std::ceil(heights[axis] / bin_width), kMaxBins));
        bin_width = heights[axis] / lattice.bins[axis];
      } else {
        bin_width = std::fmax(bin_width, least_open_width);
      }
      lattice.to_bins[axis] = normals[axis] * (1 / bin_width);
      lattice.reach[axis] = r / bin_width + Lattice::kMargin;
      lattice.inverse_reach[axis] = static_cast<float>(1 / lattice.reach[axis]);
    }
    if (!lattice.images.cover(greatest_shift)) return PairFault::ThinCell;
    for (int axis = 0; axis < width; ++axis) {
      lattice.image_steps[axis] = lattice.images.number_of(lattice.multiples[axis]);
    }
    const double slant = std::abs(normals[0].dot(normals[1])) +
                         std::abs(normals[1].dot(normals[2])) +
                         std::abs(normals[2].dot(normals[0]));
    lattice.is_orthogonal = slant < 1e-5;
    return PairFault::None;
  }
};

}  // namespace torch_knn
