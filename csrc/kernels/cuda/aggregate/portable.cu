#include "kernels/common/aggregate/sums.h"
#include "kernels/cuda/core/parallel_for.cuh"

namespace torch_knn::cuda {

#define TORCH_KNN_AGGREGATE(Value, is_aligned)                                                     \
  template void launch_for(const SumNeighbors<Value, GpuRun<Value, is_aligned>>&, int64_t,         \
                           Device);                                                                \
  template void launch_for(const ChooseNeighbors<Value, GpuRun<Value, is_aligned>>&, int64_t,      \
                           Device);                                                                \
  template void launch_for(const SumChoosers<Value, GpuRun<Value, is_aligned>>&, int64_t, Device); \
  template void launch_teams(const DotNeighbors<Value, GpuRun<Value, is_aligned>>&, int64_t, Device)

TORCH_KNN_AGGREGATE(float, true);
TORCH_KNN_AGGREGATE(float, false);
TORCH_KNN_AGGREGATE(double, true);
TORCH_KNN_AGGREGATE(double, false);
TORCH_KNN_AGGREGATE(Float16, true);
TORCH_KNN_AGGREGATE(Float16, false);
TORCH_KNN_AGGREGATE(BFloat16, true);
TORCH_KNN_AGGREGATE(BFloat16, false);

}  // namespace torch_knn::cuda

TORCH_KNN_FOR(torch_knn::LabelPairs<int32_t>);
TORCH_KNN_FOR(torch_knn::LabelPairs<int64_t>);
