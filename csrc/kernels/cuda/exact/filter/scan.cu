#include "kernels/cuda/exact/filter/epilogues.cuh"
#include "kernels/cuda/tile/gemm.cuh"

namespace torch_knn::cuda {
namespace {

template <Pass kPass, bool kGroups = false>
void launch(const Scan& scan, bool uses_wgmma, Device device) {
  using Gemm = TileGemm<Fp16, ScanTask, ScanEpilogue<kPass, kGroups>>;
  (uses_wgmma ? Gemm::launch_wgmma : Gemm::launch_mma)(scan, scan.chunk.blocks * scan.grid.splits,
                                                       device);
}

}  // namespace

void launch_scan(Pass pass, Scan scan, bool uses_wgmma, Device device) {
  scan.biases = pass == Pass::Collect ? scan.corpus.upper_bias : scan.corpus.lower_bias;
  const bool has_groups = scan.corpus.groups != nullptr;
  auto chosen = pass == Pass::Best ? launch<Pass::Best> : launch<Pass::Extent>;
  if (pass == Pass::Bound) chosen = has_groups ? launch<Pass::Bound, true> : launch<Pass::Bound>;
  if (pass == Pass::Collect)
    chosen = has_groups ? launch<Pass::Collect, true> : launch<Pass::Collect>;
  chosen(scan, uses_wgmma, device);
}

}  // namespace torch_knn::cuda
