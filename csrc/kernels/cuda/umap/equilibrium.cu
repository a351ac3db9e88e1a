#include "kernels/common/umap/energy.h"
#include "kernels/common/umap/solvers.h"
#include "kernels/cuda/core/parallel_for.cuh"

namespace umap = torch_knn::umap;

TORCH_KNN_FOR(umap::RingKeys);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, umap::Charges);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_TEAMS, umap::EnergyGradient);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_TEAMS, umap::HessianProduct);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_TEAMS, umap::ChargeGradient);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, umap::WeightGradient);

TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, umap::StartDescent);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_REDUCTION, umap::AssessDescent);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, umap::Descend);

TORCH_KNN_FOR_DTYPES(TORCH_KNN_REDUCTION, umap::ChooseLength);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_REDUCTION, umap::TakeStep);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, umap::TurnDirection);
