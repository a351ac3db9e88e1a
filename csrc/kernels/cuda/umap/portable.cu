#include "kernels/common/umap/layout.h"
#include "kernels/common/umap/loss.h"
#include "kernels/common/umap/memberships.h"
#include "kernels/common/umap/mirrors.h"
#include "kernels/common/umap/placement.h"
#include "kernels/common/umap/ritz.h"
#include "kernels/common/umap/sampling.h"
#include "kernels/cuda/core/parallel_for.cuh"

namespace umap = torch_knn::umap;

TORCH_KNN_FOR_DTYPES(TORCH_KNN_EACH, umap::Memberships);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_EACH, umap::MembershipGradient);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_EACH, umap::Mirrors);

TORCH_KNN_FOR_DTYPES(TORCH_KNN_REDUCTION, umap::FirstBadWeight);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_REDUCTION, umap::HeaviestWeight);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_EACH, umap::Tickets);
TORCH_KNN_EACH(umap::DrawEdges);

TORCH_KNN_FOR_DTYPES(TORCH_KNN_REDUCTION, umap::Loss);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_EACH, umap::LossGradient);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_EACH, umap::GradientFromQuanta);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_EACH, umap::LossPairs);

TORCH_KNN_FOR_DTYPES(TORCH_KNN_EACH, umap::SideOwners);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_EACH, umap::FillLinks);
TORCH_KNN_EACH(umap::FindStarts<int32_t>);
TORCH_KNN_EACH(umap::FindStarts<int64_t>);

TORCH_KNN_EACH(umap::PlantTrees);
TORCH_KNN_EACH(umap::JoinTrees);
TORCH_KNN_EACH(umap::CountTrees);
TORCH_KNN_EACH(umap::ComponentKeys);
TORCH_KNN_EACH(umap::MarkChanges);
TORCH_KNN_EACH(umap::NumberVertices);
TORCH_KNN_EACH(umap::CountLargeComponents);

TORCH_KNN_EACH(umap::StartBlock);
TORCH_KNN_EACH(umap::ApplyLaplacian);
TORCH_KNN_EACH(umap::FilterStep);
TORCH_KNN_EACH(umap::PartMoments);
TORCH_KNN_EACH(umap::SumMoments);
TORCH_KNN_REDUCTION(umap::SolveRitz);
TORCH_KNN_EACH(umap::RotateBlock);

TORCH_KNN_EACH(umap::CellAreas);
TORCH_KNN_EACH(umap::MeasureReach);
TORCH_KNN_EACH(umap::PlaceVertices);

TORCH_KNN_EACH(umap::LayoutEpoch<0>);
TORCH_KNN_EACH(umap::LayoutEpoch<2>);
TORCH_KNN_EACH(umap::LayoutEpoch<4>);
TORCH_KNN_EACH(umap::LayoutEpoch<8>);
TORCH_KNN_EACH(umap::LayoutEpoch<16>);
