#include "kernels/cuda/exact/filter/scan.cuh"
#include "kernels/cuda/exact/filter/segments.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kPlanThreads = 256;

__global__ void __launch_bounds__(kPlanThreads)
    plan_each_scan(const __grid_constant__ SegmentPlan plan, const Scope scope, const Chunk chunk,
                   int steps) {
  plan_segments(plan, blockIdx.x, scope, chunk, steps);
}

}  // namespace

void launch_scan(const Scan& scan, bool uses_wgmma, Device device) {
  auto chosen =
      scan.corpus.packing == Packing::Fp16 ? launch_with_scores<Fp16Scores> : launch_integer_scan;
  if (scan.pass == Pass::Best) chosen = launch_with_epilogue<BestEpilogue>;
  if (scan.pass == Pass::Extent) chosen = launch_with_epilogue<ExtentEpilogue>;
  chosen(scan, uses_wgmma, device);
}

void launch_plan_segments(const SegmentPlan& plan, const Scope& scope, const Chunk& chunk,
                          int steps, Device device) {
  plan_each_scan<<<plan.scans, kPlanThreads, 0, device.stream>>>(plan, scope, chunk, steps);
}

}  // namespace torch_knn::cuda
