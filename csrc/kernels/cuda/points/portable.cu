#include "kernels/common/points/pairs.h"
#include "kernels/cuda/core/parallel_for.cuh"

TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, torch_knn::MakeLattices);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, torch_knn::BinAtoms);
TORCH_KNN_FOR(torch_knn::ListMembers);
TORCH_KNN_FOR(torch_knn::PlaceAtoms);
TORCH_KNN_TEAMS(torch_knn::FindLimits);
TORCH_KNN_TEAMS(torch_knn::CountPairs);
TORCH_KNN_FOR(torch_knn::ByLanes<torch_knn::CountPairs>);
TORCH_KNN_TEAMS(torch_knn::ListPairs);
TORCH_KNN_FOR(torch_knn::ByLanes<torch_knn::ListPairs>);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_TEAMS, torch_knn::WritePairs);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, torch_knn::PadPairs);
