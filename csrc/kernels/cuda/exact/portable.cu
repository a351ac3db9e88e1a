#include "kernels/common/exact/failed_queries.h"
#include "kernels/cuda/core/parallel_for.cuh"
#include "kernels/cuda/exact/subset.h"

TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, torch_knn::MarkFailedQueries);
TORCH_KNN_FOR(torch_knn::cuda::ListUnmasked);
TORCH_KNN_FOR(torch_knn::cuda::ListForDirect);
