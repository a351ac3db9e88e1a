#include "support/cuda_context.h"

namespace torch_knn {

void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  // Or the next operator would report it again.
  static_cast<void>(cudaGetLastError());
  TORCH_CHECK(
      status != cudaErrorNoKernelImageForDevice,
      "torch_knn was built without kernels for this GPU. Reinstall it on this machine, or "
      "add the GPU's architecture to TORCH_CUDA_ARCH_LIST; `python -m torch_knn` lists both.");
  TORCH_CHECK(status != cudaErrorInsufficientDriver, "torch_knn was built with CUDA ",
              CUDART_VERSION / 1000,
              ", which this driver is too old for. Rebuild it with the toolkit that matches "
              "torch.version.cuda.");
  TORCH_CHECK(false, "CUDA error in torch_knn: ", cudaGetErrorString(status));
}

}  // namespace torch_knn
