#include "kernels/common/softmin/softmin.h"
#include "kernels/cuda/core/parallel_for.cuh"

TORCH_KNN_FOR_DTYPES(TORCH_KNN_TEAMS, torch_knn::FinishSoftmin);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, torch_knn::AddSplits);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_REDUCTION, torch_knn::TemperatureGradient);
