#pragma once

#include "kernels/common/metric.h"
#include "kernels/cpu/core/simd.h"

namespace torch_knn::cpu {

// Writes row * inverse_norm - centre, and returns its squared norm. The product is rounded first,
// as in the distance function: the filter's bound relies on both seeing the same unit vector.
template <class T>
T centre_row(Row<T> row, const T* centre, int64_t width, InstructionSet instructions, T* centred);

}  // namespace torch_knn::cpu
