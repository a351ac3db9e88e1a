#include <vector>

#include "kernels/cpu/points/farthest_buckets.h"
#include "ops/points/sampling.h"
#include "ops/spatial/spatial.h"
#include "support/diagnostics.h"
#include "support/progress.h"
#include "tuning/point_paths.h"

namespace torch_knn {
namespace {

template <class T>
void sample_by_steps(const Farthest<T>& work, Progress& progress) {
  // An item is shared among threads only where each gets this many values a step.
  constexpr int64_t kShareValues = 1 << 14;
  const bool shares_items = work.items.count < at::get_num_threads() / 2 + 1;
  const auto sample = [&](int64_t item) {
    const int64_t size = work.items.span(item).size;
    const int64_t most_shares = shares_items ? at::get_num_threads() : 1;
    std::vector<Candidate<T>> bests(
        std::clamp<int64_t>(size * work.rows.width / kShareValues, 1, most_shares));
    const int64_t share_size = ceil_div(size, std::ssize(bests));
    Candidate<T> last = Candidate<T>::padding();
    const Span samples = work.samples_of(item);
    for (int64_t step = 0; step < samples.size; ++step) {
      progress.update(samples.begin + step);
      parallel_tasks(std::ssize(bests), [&](int64_t share) {
        const Farthest<T> own = work;
        bests[share] = own.best_of(item, step, last, {share * share_size, share_size}, 1);
      });
      last = *std::min_element(bests.begin(), bests.end());
      work.write(item, step, last);
    }
  };
  if (shares_items) {
    for (int64_t item = 0; item < work.items.count; ++item) sample(item);
  } else {
    parallel_tasks(work.items.count, sample);
  }
}

template <int kAxes, class T>
void sample_by_buckets(const Farthest<T>& work, const at::Tensor& like, Progress& progress) {
  constexpr int64_t kStepsBetweenChecks = 64;
  const Buffer<Point<T, kAxes>> points(like, work.rows.rows);
  parallel_for(like, work.rows.rows, 16,
               MakePoints<T, kAxes>{work.rows, work.labels, work.items, points.data()});
  order_points_on_cpu(points.data(), work.items, cpu::kBucketBits);
  parallel_tasks(work.items.count, [&](int64_t item) {
    const Span span = work.items.span(item);
    cpu::FarthestBuckets<T, kAxes> buckets(points.data(), span, instruction_set());
    Candidate<T> last = work.best_of(item, 0, Candidate<T>::padding(), {0, span.size}, 1);
    const Span samples = work.samples_of(item);
    for (int64_t step = 0; step < samples.size; ++step) {
      if (step > 0 && !last.is_padding()) last = buckets.take(last.index);
      work.write(item, step, last);
      if (step % kStepsBetweenChecks != 0) continue;
      cpu::check_interrupt();
      progress.update(samples.begin + step);
    }
  });
}

}  // namespace

template <class T>
void sample_on_cpu(const Farthest<T>& work, const at::Tensor& like) {
  const Span last = work.samples_of(work.items.count - 1);
  Progress progress("samples", last.begin + last.size);
  const tuning::SamplingShape shape = {work.items, work.rows.width, work.samples,
                                       std::is_same_v<T, double>};
  if (tuning::sampling_uses_buckets(shape, /*is_cpu=*/true, forced_path())) {
    visit_either<kNarrowSpace, kWideSpace>(work.rows.width <= kNarrowSpace, [&](auto axes) {
      sample_by_buckets<axes.value>(work, like, progress);
    });
  } else {
    sample_by_steps(work, progress);
  }
  progress.finish();
}

TORCH_KNN_INSTANTIATE(sample_on_cpu);

}  // namespace torch_knn
