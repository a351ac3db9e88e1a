#pragma once

#include "kernels/cuda/exact/filter/epilogues.cuh"
#include "kernels/cuda/tile/gemm.cuh"

namespace torch_knn::cuda {

template <class Epilogue>
void launch_with_epilogue(const Scan& scan, bool uses_wgmma, Device device) {
  using Gemm = TileGemm<typename Epilogue::Format, ScanTask, Epilogue>;
  const int blocks =
      scan.segments.counts ? device.multiprocessors : scan.chunk.blocks * scan.grid.splits;
  (uses_wgmma ? Gemm::launch_wgmma : Gemm::launch_mma)(scan, blocks, device);
}

// For the passes that every packing has.
template <class Scores>
void launch_with_scores(const Scan& scan, bool uses_wgmma, Device device) {
  (scan.pass == Pass::Bound
       ? launch_with_epilogue<BoundEpilogue<Scores>>
       : launch_with_epilogue<CollectEpilogue<Scores>>)(scan, uses_wgmma, device);
}

void launch_integer_scan(const Scan& scan, bool uses_wgmma, Device device);

}  // namespace torch_knn::cuda
