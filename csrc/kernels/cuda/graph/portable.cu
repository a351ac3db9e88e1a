#include "kernels/common/graph/forest.h"
#include "kernels/common/graph/islands.h"
#include "kernels/common/graph/nn_descent.h"
#include "kernels/common/graph/prune.h"
#include "kernels/cuda/core/parallel_for.cuh"

namespace graph = torch_knn::graph;

TORCH_KNN_FOR(graph::ChooseDirections);
TORCH_KNN_FOR(graph::SetThresholds);
TORCH_KNN_FOR(graph::LeafGroups);

TORCH_KNN_FOR(graph::GivenGroups);
TORCH_KNN_FOR(graph::FillingGroups);
TORCH_KNN_REDUCTION(graph::MarkNew);
TORCH_KNN_FOR(graph::SampleForward);
TORCH_KNN_FOR(graph::SampleReverse);

TORCH_KNN_FOR(graph::CountDetours);
TORCH_KNN_FOR(graph::ReverseEdges);
TORCH_KNN_FOR(graph::MergeEdges);

TORCH_KNN_FOR(graph::HashRows);
TORCH_KNN_FOR(graph::MarkCopies);
TORCH_KNN_FOR(graph::UniteEdges);
TORCH_KNN_FOR(graph::FindIslands);
