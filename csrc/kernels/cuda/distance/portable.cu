#include "kernels/common/distance/centres.h"
#include "kernels/common/distance/row_forms.h"
#include "kernels/cuda/core/parallel_for.cuh"
#include "kernels/cuda/distance/pairs.h"

TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, torch_knn::RowOffsets);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, torch_knn::CentreRows);
TORCH_KNN_FOR(torch_knn::ChooseCentres<float>);
TORCH_KNN_FOR(torch_knn::PackBits);
TORCH_KNN_FOR(torch_knn::CountOnes);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, torch_knn::cuda::FindOwners);
