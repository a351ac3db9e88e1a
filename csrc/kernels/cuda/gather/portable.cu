#include "kernels/common/gather/fill_rows.h"
#include "kernels/cuda/core/parallel_for.cuh"

TORCH_KNN_TEAMS(torch_knn::FillRows<1>);
TORCH_KNN_TEAMS(torch_knn::FillRows<2>);
TORCH_KNN_TEAMS(torch_knn::FillRows<4>);
TORCH_KNN_TEAMS(torch_knn::FillRows<8>);
TORCH_KNN_TEAMS(torch_knn::FillRows<16>);
