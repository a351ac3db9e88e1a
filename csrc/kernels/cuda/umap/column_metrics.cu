#include "kernels/common/umap/column_metrics.h"
#include "kernels/cuda/core/parallel_for.cuh"

namespace umap = torch_knn::umap;

template <class T>
using Hamming = umap::ColumnDistances<T, umap::ColumnMetric::Hamming>;
template <class T>
using Canberra = umap::ColumnDistances<T, umap::ColumnMetric::Canberra>;
template <class T>
using BrayCurtis = umap::ColumnDistances<T, umap::ColumnMetric::BrayCurtis>;

TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, Hamming);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, Canberra);
TORCH_KNN_FOR_DTYPES(TORCH_KNN_FOR, BrayCurtis);
