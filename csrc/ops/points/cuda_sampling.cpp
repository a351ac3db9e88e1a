#include "kernels/cuda/points/points.h"
#include "ops/points/sampling.h"
#include "ops/spatial/cuda_index.h"
#include "support/diagnostics.h"
#include "tuning/point_paths.h"

namespace torch_knn {

template <class T>
void sample_on_cuda(const Farthest<T>& work, const at::Tensor& like, cuda::Device device) {
  const tuning::SamplingShape shape = {work.items, work.rows.width, work.samples,
                                       std::is_same_v<T, double>};
  const bool uses_buckets = tuning::sampling_uses_buckets(shape, /*is_cpu=*/false, forced_path());
  const int shares = tuning::sampling_shares(shape, device.multiprocessors);
  if (!uses_buckets && shares == 1) return cuda::launch_farthest_by_items(work, device);

  const int64_t steps = uses_buckets ? tuning::samples_before_buckets(shape) : work.samples;
  const Buffer<Candidate<T>> bests(like, 2L * shares * work.items.count);
  cuda::launch_farthest_by_steps(work, steps, shares, bests.data(), device);
  if (steps == work.samples) return;

  const auto index = cuda_index<kNarrowSpace>(work.rows, work.labels, work.items, like, device);
  const Buffer<T> gaps(like, work.rows.rows);
  const Buffer<cuda::FarthestTwo<T>> leaves(
      like, ceil_div(work.rows.rows, cuda::kWarp) + work.items.count);
  cuda::launch_farthest_by_buckets<T>({work, steps, index.tree(), gaps.data(), leaves.data()},
                                      device);
}

TORCH_KNN_INSTANTIATE(sample_on_cuda);

}  // namespace torch_knn
