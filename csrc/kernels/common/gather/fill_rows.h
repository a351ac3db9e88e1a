#pragma once

#include "kernels/common/portable.h"

namespace torch_knn {

// Writes its filler all over each selected row whose number is negative. A value of any dtype is
// moved as kBytes bytes.
template <int kBytes>
struct FillRows {
  struct alignas(kBytes) Value {
    char bytes[kBytes];
  };

  static constexpr int kTeamLanes = 8;

  const int64_t* rows;
  const void* fillers;
  int64_t width;
  void* selected;

  template <class Team>
  TORCH_KNN_PORTABLE void operator()(int64_t place, Team team) const {
    if (rows[place] >= 0) return;
    const Value filler = static_cast<const Value*>(fillers)[place];
    for (int64_t column = team.rank(); column < width; column += Team::kSize) {
      static_cast<Value*>(selected)[place * width + column] = filler;
    }
  }
};

}  // namespace torch_knn
