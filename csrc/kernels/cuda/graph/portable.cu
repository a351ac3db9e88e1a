#include "kernels/common/graph/forest.h"
#include "kernels/common/graph/islands.h"
#include "kernels/common/graph/nn_descent.h"
#include "kernels/common/graph/prune.h"
#include "kernels/cuda/core/parallel_for.cuh"

namespace graph = torch_knn::graph;

TORCH_KNN_EACH(graph::ChooseDirections);
TORCH_KNN_EACH(graph::SetThresholds);
TORCH_KNN_EACH(graph::LeafGroups);

TORCH_KNN_EACH(graph::GivenGroups);
TORCH_KNN_EACH(graph::FillingGroups);
TORCH_KNN_REDUCTION(graph::MarkNew);
TORCH_KNN_EACH(graph::SampleForward);
TORCH_KNN_EACH(graph::SampleReverse);

TORCH_KNN_EACH(graph::CountDetours);
TORCH_KNN_EACH(graph::ReverseEdges);
TORCH_KNN_EACH(graph::MergeEdges);

TORCH_KNN_EACH(graph::HashRows);
TORCH_KNN_EACH(graph::MarkCopies);
TORCH_KNN_EACH(graph::UniteEdges);
TORCH_KNN_EACH(graph::FindIslands);
