#pragma once

// Launchers enqueue work and return at once; the host checks for launch errors.

#include <cuda_runtime_api.h>

#include <cstdint>

namespace torch_knn::cuda {

inline constexpr int kWarp = 32;
// The columns of a row that kernels read at once.
inline constexpr int kVecSize = 4;

struct Device {
  unsigned index;
  cudaStream_t stream;
  int multiprocessors;
};

}  // namespace torch_knn::cuda

namespace torch_knn {

// Throws unless all went well. The host defines it, since kernels know no torch.
void check_cuda(cudaError_t status);

}  // namespace torch_knn
