#include "kernels/common/gather/select_rows.h"
#include "kernels/cuda/core/parallel_for.cuh"

TORCH_KNN_FOR(torch_knn::SelectRows<1>);
TORCH_KNN_FOR(torch_knn::SelectRows<2>);
TORCH_KNN_FOR(torch_knn::SelectRows<4>);
TORCH_KNN_FOR(torch_knn::SelectRows<8>);
TORCH_KNN_FOR(torch_knn::SelectRows<16>);
