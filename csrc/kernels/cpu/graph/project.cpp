#include "kernels/cpu/graph/graph.h"

namespace torch_knn::cpu {
namespace {

TORCH_KNN_INLINE float sum_products(Row<float> x, Row<float> from, Row<float> to, int64_t width) {
  using Vector = Lanes<float, 32>::Vector;
  constexpr int64_t kCount = Lanes<float, 32>::kCount;
  Vector sums = {};
  int64_t column = 0;
  for (; column + kCount <= width; column += kCount) {
    Vector own;
    Vector origin;
    Vector end;
    load(own, x.values + column);
    load(origin, from.values + column);
    load(end, to.values + column);
    origin *= from.inverse_norm;
    sums += (own * x.inverse_norm - origin) * (end * to.inverse_norm - origin);
  }
  float sum =
      ((sums[0] + sums[4]) + (sums[1] + sums[5])) + ((sums[2] + sums[6]) + (sums[3] + sums[7]));
  for (; column < width; ++column) {
    const float origin = from.values[column] * from.inverse_norm;
    sum += (x.values[column] * x.inverse_norm - origin) *
           (to.values[column] * to.inverse_norm - origin);
  }
  return sum;
}

}  // namespace

float project(Row<float> x, Row<float> from, Row<float> to, int64_t width,
              InstructionSet instructions) {
  return run_with<sum_products>(instructions, x, from, to, width);
}

}  // namespace torch_knn::cpu
