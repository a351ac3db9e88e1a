#include "kernels/common/kmeans/steps.h"
#include "kernels/cuda/core/parallel_for.cuh"

namespace steps = torch_knn::kmeans_kernels;

TORCH_KNN_EACH(steps::DrawRows);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_EACH, steps::SumBlocks);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_EACH, steps::MoveToMeans);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_EACH, steps::Appraise);

TORCH_KNN_FOR_DTYPES(TORCH_KNN_EACH, steps::Reseed);
TORCH_KNN_EACH(steps::SumRuns);
