#include "kernels/common/kmeans/steps.h"
#include "kernels/cuda/core/parallel_for.cuh"

namespace steps = torch_knn::kmeans_kernels;

TORCH_KNN_FOR(steps::DrawRows);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, steps::SumBlocks);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, steps::MoveToMeans);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, steps::Appraise);

TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, steps::Reseed);
TORCH_KNN_FOR(steps::SumRuns);
