#pragma once

// The C++ interface. Each function calls the operator of the same name through the dispatcher, so
// it is differentiable and follows the same contract as torch.ops.torch_knn.

#include <torch_knn/graphs.h>
#include <torch_knn/indexes.h>
#include <torch_knn/kmeans.h>
#include <torch_knn/neighbors.h>
#include <torch_knn/points.h>
#include <torch_knn/progress.h>
#include <torch_knn/umap.h>
