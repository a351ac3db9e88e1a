#pragma once

#include "kernels/common/problem.h"
#include "kernels/cpu/core/simd.h"

namespace torch_knn::cpu {

// Completes the gradient of the given rows of one input. It adds pairs in their own order, so the
// result does not depend on how rows are shared among threads.
template <class T>
void accumulate_gradient(const PairGradients<T>& work, Side side, Span owned,
                         InstructionSet instructions);

}  // namespace torch_knn::cpu
