#include "kernels/cuda/exact/filter/scan.cuh"

namespace torch_knn::cuda {

void launch_integer_scan(const Scan& scan, bool uses_wgmma, Device device) {
  auto chosen = launch_with_scores<Int8Scores>;
  if (scan.corpus.packing == Packing::Hamming) chosen = launch_with_scores<HammingScores>;
  if (scan.corpus.packing == Packing::Jaccard) chosen = launch_with_scores<JaccardScores>;
  chosen(scan, uses_wgmma, device);
}

}  // namespace torch_knn::cuda
