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

  const int64_t steps = uses_buckets ? 1 : work.samples;
  const Buffer<Candidate<T>> bests(like, 2L * shares * work.items.count);
  cuda::launch_farthest_by_steps(work, steps, shares, bests.data(), device);
  if (steps == work.samples) return;

  const auto index = cuda_index<kNarrowSpace>(work.rows, work.labels, work.items, like, device);
  cuda::FarthestBuckets<T> buckets = {};
  buckets.work = work;
  buckets.tree = index.tree();
  Scratch scratch;
  scratch.take_together([&](Pieces& pieces) {
    buckets.places = pieces.take<uint32_t>(work.rows.rows);
    buckets.gaps = pieces.take<T>(work.rows.rows);
    buckets.leaves = pieces.take<Candidate<T>>(cuda::box_slots(work.items, cuda::kWarp));
    buckets.branches = pieces.take<Candidate<T>>(cuda::box_slots(work.items, cuda::kBranchPlaces));
    buckets.rounds = pieces.take<Span>(work.items.count);
    buckets.counts = pieces.take<cuda::BucketCounts>(1);
  });
  cuda::launch_farthest_by_buckets(buckets, device);
}

TORCH_KNN_INSTANTIATE(sample_on_cuda);

}  // namespace torch_knn
