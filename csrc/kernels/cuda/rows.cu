#include "kernels/common/rows.h"
#include "kernels/cuda/each.cuh"

TORCH_KNN_FOR_DTYPES(TORCH_KNN_EACH, torch_knn::RowOffsets);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_EACH, torch_knn::CentreRows);
TORCH_KNN_EACH(torch_knn::PackBits);
TORCH_KNN_EACH(torch_knn::CountOnes);
