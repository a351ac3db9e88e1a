// Every file is built for the same architectures, so these two kernels stand for all.

#include "kernels/cuda/core/instruction_sets.cuh"

namespace torch_knn::cuda {
namespace {

__global__ void __launch_bounds__(kHasMma ? 2 * kWarp : kWarp) probe_mma() {}
__global__ void __launch_bounds__(kHasWgmma ? 2 * kWarp : kWarp) probe_wgmma() {}

bool is_unbounded(void (*kernel)()) {
  cudaFuncAttributes attributes{};
  check_cuda(cudaFuncGetAttributes(&attributes, kernel));
  return attributes.maxThreadsPerBlock > kWarp;
}

}  // namespace

bool has_mma_kernels() { return is_unbounded(probe_mma); }
bool has_wgmma_kernels() { return is_unbounded(probe_wgmma); }

}  // namespace torch_knn::cuda
