#include "kernels/common/sparse/pairs.h"
#include "kernels/common/sparse/tiles.h"
#include "kernels/cuda/core/parallel_for.cuh"

namespace sparse = torch_knn::sparse;

TORCH_KNN_FOR(sparse::PrepareRows);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_TEAMS, sparse::DistanceTiles);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, sparse::PairDistances);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, sparse::ValueGradients);
