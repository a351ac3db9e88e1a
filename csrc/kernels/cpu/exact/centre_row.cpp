#include "kernels/cpu/exact/score_tile.h"

namespace torch_knn::cpu {
namespace {

template <class T>
TORCH_KNN_INLINE T subtract_centre(Row<T> row, const T* centre, int64_t width, T* centred) {
  using Vector = typename Lanes<T, 32>::Vector;
  constexpr int64_t kCount = Lanes<T, 32>::kCount;
  Vector squares = {};
  int64_t column = 0;
  for (; width - column >= kCount; column += kCount) {
    Vector value;
    Vector origin;
    load(value, row.values + column);
    load(origin, centre + column);
    value = value * row.inverse_norm - origin;
    store(centred + column, value);
    squares += value * value;
  }
  T square = 0;
  for (; column < width; ++column) {
    centred[column] = row.values[column] * row.inverse_norm - centre[column];
    square += centred[column] * centred[column];
  }
  for (int64_t lane = 0; lane < kCount; ++lane) square += squares[lane];
  return square;
}

}  // namespace

template <class T>
T centre_row(Row<T> row, const T* centre, int64_t width, InstructionSet instructions, T* centred) {
  return run_with<subtract_centre<T>>(instructions, row, centre, width, centred);
}

TORCH_KNN_INSTANTIATE(centre_row);

}  // namespace torch_knn::cpu
