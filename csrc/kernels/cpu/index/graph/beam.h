#pragma once

#include <memory_resource>

#include "kernels/common/index/graph/beam.h"
#include "kernels/cpu/core/simd.h"

namespace torch_knn::cpu {

void search_graph(const graph::BeamSearch& search, Span queries, InstructionSet instructions,
                  std::pmr::memory_resource* memory);

}  // namespace torch_knn::cpu
