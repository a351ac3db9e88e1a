#pragma once

#include <atomic>

#include "kernels/common/graph/join.h"
#include "kernels/common/metric.h"
#include "kernels/cpu/core/simd.h"

namespace torch_knn::cpu {

// Joins some of the groups. Threads that share the lists must share the locks, one a row.
void join_groups(const graph::Join& join, Span groups, std::atomic_flag* locks,
                 InstructionSet instructions);

// (x - from) . (to - from), of the rows times their inverse norms.
float project(Row<float> x, Row<float> from, Row<float> to, int64_t width,
              InstructionSet instructions);

}  // namespace torch_knn::cpu
