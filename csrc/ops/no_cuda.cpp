// Stands in for the CUDA hosts in a build without them.

#include <torch/library.h>

namespace torch_knn {
namespace {

void explain(const c10::OperatorHandle& /*op*/, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK(
      false,
      "torch_knn got a CUDA tensor, but was built for the CPU only. To rebuild it, install a "
      "CUDA build of torch and the CUDA toolkit, put nvcc on PATH (or set CUDA_HOME), and "
      "run in its source folder: TORCH_KNN_CUDA=ON pip install --no-build-isolation "
      "--force-reinstall --no-deps .");
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_knn, CUDA, library) {
  for (const char* name : {"_knn_search", "_neighbor_distance", "_neighbor_distance_backward"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&explain>());
  }
}

}  // namespace torch_knn
