#include "kernels/cuda/exact/filter/scan.cuh"

namespace torch_knn::cuda {

void launch_scan(const Scan& scan, bool uses_wgmma, Device device) {
  auto chosen =
      scan.corpus.packing == Packing::Fp16 ? launch_with_scores<Fp16Scores> : launch_integer_scan;
  if (scan.pass == Pass::Best) chosen = launch_with_epilogue<BestEpilogue>;
  if (scan.pass == Pass::Extent) chosen = launch_with_epilogue<ExtentEpilogue>;
  if (scan.pass == Pass::Store) chosen = launch_with_epilogue<StoreEpilogue>;
  chosen(scan, uses_wgmma, device);
}

}  // namespace torch_knn::cuda
