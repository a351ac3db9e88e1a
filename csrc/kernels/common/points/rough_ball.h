#pragma once

// A first look at some atoms, in float32. It settles all but those very near the cutoff.

#include "kernels/common/points/cell_list.h"

namespace torch_knn {

class RoughBall {
 public:
  static constexpr int kAtomsAtOnce = 32;

  struct Look {
    uint32_t near;  // A bit for each atom. The others are no neighbours.
    bool is_sure;   // Whether all of those lie within the cutoff.
  };

  // For the atoms of one row, as they are seen at an offset.
  TORCH_KNN_PORTABLE RoughBall(const Vector3& centre, const Vector3& offset, double cutoff,
                               uint32_t row_tag)
      : centre_(RoughAtom::of(centre - offset, row_tag)),
        square_(static_cast<float>(cutoff * cutoff)) {
    const Vector3 sizes = centre.absolute() + offset.absolute();
    const double scale = sizes[0] + sizes[1] + sizes[2] + cutoff;
    // Rounding moves a vector by at most a quarter of this. The rest covers that of its square.
    const double error = 0x1p-21 * scale;
    const bool squares_fit = cutoff > 1e-12 && scale < 1e15;
    doubt_ = squares_fit ? static_cast<float>((2 * cutoff + error) * error) : kInfinity<float>;
  }

  TORCH_KNN_PORTABLE Look look_at(const RoughAtom* atoms, int count) const {
    Look look = {0, true};
    for (int i = count - 1; i >= 0; --i) {
      const RoughAtom atom = atoms[i];
      float excess = -square_;
      for (int axis = 0; axis < kSpace; ++axis) {
        const float difference = atom.position[axis] - centre_.position[axis];
        excess += difference * difference;
      }
      const uint32_t is_near = excess > doubt_ ? 0 : 1;
      look.near = 2 * look.near + (is_near & (atom.row_tag == centre_.row_tag ? 1U : 0U));
      look.is_sure &= std::abs(excess) > doubt_;
    }
    return look;
  }

 private:
  RoughAtom centre_;
  float square_;
  float doubt_ = 0;  // In a square.
};

}  // namespace torch_knn
