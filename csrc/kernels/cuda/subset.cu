#include "kernels/cuda/each.cuh"
#include "kernels/cuda/subset.h"

TORCH_KNN_EACH(torch_knn::cuda::ListUnmasked);
TORCH_KNN_EACH(torch_knn::cuda::ListForDirect);
