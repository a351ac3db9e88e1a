// Stands in for the CUDA hosts in a build without them.

#include "support/no_cuda.h"

#include <torch/library.h>

namespace torch_knn {
namespace {

void explain(const c10::OperatorHandle& /*op*/, torch::jit::Stack* /*stack*/) { refuse_cuda(); }

}  // namespace

TORCH_LIBRARY_IMPL(torch_knn, CUDA, library) {
  for (const char* name : {"_knn_search", "_neighbor_distance", "_neighbor_distance_backward"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&explain>());
  }
}

}  // namespace torch_knn
