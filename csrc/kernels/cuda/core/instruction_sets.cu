// Every file is built for the same architectures, so these two kernels stand for all. Where one
// lacks its instructions it is bounded to one warp, which the host can see, even in code that the
// driver compiled from PTX.

#include "kernels/cuda/core/launch.h"

namespace torch_knn::cuda {
namespace {

#if __CUDA_ARCH__ >= 800
__global__ void probe_mma() {}
#else
__global__ void __launch_bounds__(kWarp) probe_mma() {}
#endif

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
__global__ void probe_wgmma() {}
#else
__global__ void __launch_bounds__(kWarp) probe_wgmma() {}
#endif

bool is_unbounded(void (*kernel)()) {
  cudaFuncAttributes attributes{};
  check_cuda(cudaFuncGetAttributes(&attributes, kernel));
  return attributes.maxThreadsPerBlock > kWarp;
}

}  // namespace

bool has_mma_kernels() { return is_unbounded(probe_mma); }
bool has_wgmma_kernels() { return is_unbounded(probe_wgmma); }

}  // namespace torch_knn::cuda
