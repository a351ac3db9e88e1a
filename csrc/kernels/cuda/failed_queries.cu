#include "kernels/common/failed_queries.h"
#include "kernels/cuda/each.cuh"

TORCH_KNN_FOR_DTYPES(TORCH_KNN_EACH, torch_knn::MarkFailedQueries);
