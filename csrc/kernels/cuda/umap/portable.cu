#include "kernels/common/umap/curved.h"
#include "kernels/common/umap/density.h"
#include "kernels/common/umap/layout.h"
#include "kernels/common/umap/loss.h"
#include "kernels/common/umap/memberships.h"
#include "kernels/common/umap/mirrors.h"
#include "kernels/common/umap/placement.h"
#include "kernels/common/umap/ritz.h"
#include "kernels/common/umap/sampling.h"
#include "kernels/cuda/core/parallel_for.cuh"

namespace umap = torch_knn::umap;

TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, umap::Memberships);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, umap::MembershipGradient);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, umap::Mirrors);

TORCH_KNN_FOR_DTYPES(TORCH_KNN_REDUCTION, umap::FirstBadWeight);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_REDUCTION, umap::HeaviestWeight);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, umap::Tickets);
TORCH_KNN_FOR(umap::DrawEdges);

TORCH_KNN_FOR_DTYPES(TORCH_KNN_REDUCTION, umap::Loss);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, umap::LossGradient);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, umap::GradientFromQuanta);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, umap::LossPairs);

TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, umap::SideOwners);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, umap::FillLinks);

TORCH_KNN_FOR(umap::PlantTrees);
TORCH_KNN_FOR(umap::JoinTrees);
TORCH_KNN_FOR(umap::CountTrees);
TORCH_KNN_FOR(umap::ComponentKeys);
TORCH_KNN_FOR(umap::MarkChanges);
TORCH_KNN_FOR(umap::NumberVertices);
TORCH_KNN_FOR(umap::CountLargeComponents);

TORCH_KNN_FOR(umap::StartBlock);
TORCH_KNN_FOR(umap::ApplyLaplacian);
TORCH_KNN_FOR(umap::FilterStep);
TORCH_KNN_FOR(umap::PartMoments);
TORCH_KNN_FOR(umap::SumMoments);
TORCH_KNN_TEAMS(umap::SolveRitz);
TORCH_KNN_REDUCTION(umap::GreatestDegree);
TORCH_KNN_FOR(umap::RotateBlock);

TORCH_KNN_FOR(umap::CellAreas);
TORCH_KNN_FOR(umap::MeasureReach);
TORCH_KNN_FOR(umap::PlaceVertices);

TORCH_KNN_TEAMS(umap::LayoutEpoch<0>);
TORCH_KNN_FOR(umap::LayoutEpoch<2>);
TORCH_KNN_FOR(umap::LayoutEpoch<4>);
TORCH_KNN_FOR(umap::LayoutEpoch<8>);
TORCH_KNN_FOR(umap::LayoutEpoch<16>);
TORCH_KNN_FOR(umap::CurvedEpoch);
TORCH_KNN_REDUCTION(umap::MeasureDensities);
TORCH_KNN_FOR(umap::DensityForces);
