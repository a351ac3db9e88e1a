#pragma once

#include <cuda_runtime_api.h>

namespace torch_knn {

// Throws unless all went well. The host defines it, since kernels know no torch.
void check_cuda(cudaError_t status);

}  // namespace torch_knn
