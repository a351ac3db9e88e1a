#pragma once

#include "kernels/common/metric.h"
#include "kernels/cpu/core/simd.h"

namespace torch_knn::cpu {

// (x - from) . (to - from), of the rows times their inverse norms.
float project(Row<float> x, Row<float> from, Row<float> to, int64_t width,
              InstructionSet instructions);

}  // namespace torch_knn::cpu
