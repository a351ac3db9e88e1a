#pragma once

#include <c10/util/Exception.h>

namespace torch_knn {

[[noreturn]] inline void refuse_cuda() {
  TORCH_CHECK(
      false,
      "torch_knn got a CUDA tensor, but was built for the CPU only. To rebuild it, install a "
      "CUDA build of torch and the CUDA toolkit, put nvcc on PATH (or set CUDA_HOME), and "
      "run in its source folder: TORCH_KNN_CUDA=ON pip install --no-build-isolation "
      "--force-reinstall --no-deps .");
}

}  // namespace torch_knn
