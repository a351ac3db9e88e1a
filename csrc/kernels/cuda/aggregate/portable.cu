#include "kernels/common/aggregate/sums.h"
#include "kernels/cuda/core/parallel_for.cuh"

namespace torch_knn::cuda {

#define TORCH_KNN_AGGREGATE(Value)                                                              \
  template void launch_for(const SumNeighbors<Value, kGpuColumns<Value>>&, int64_t, Device);    \
  template void launch_for(const ChooseNeighbors<Value, kGpuColumns<Value>>&, int64_t, Device); \
  template void launch_for(const SumChoosers<Value, kGpuColumns<Value>>&, int64_t, Device);     \
  template void launch_teams(const DotNeighbors<Value, kGpuColumns<Value>>&, int64_t, Device)

TORCH_KNN_AGGREGATE(float);
TORCH_KNN_AGGREGATE(double);
TORCH_KNN_AGGREGATE(Float16);
TORCH_KNN_AGGREGATE(BFloat16);

}  // namespace torch_knn::cuda

TORCH_KNN_FOR(torch_knn::LabelPairs<int32_t>);
TORCH_KNN_FOR(torch_knn::LabelPairs<int64_t>);
