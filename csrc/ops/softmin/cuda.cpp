#include "kernels/cuda/softmin/softmin.h"
#include "ops/distance/cuda_windows.h"
#include "ops/softmin/back_ends.h"
#include "tuning/window_plan.h"

namespace torch_knn {
namespace {

// Windows with what a softmin's scan adds to them.
class SoftminWindows {
 public:
  SoftminWindows(const Softmin<float>& softmin, WindowNeeds needs, cuda::Device device)
      : softmin_(softmin), windows_(softmin.all_pairs(), needs, device), device_(device) {
    const cuda::Window& first = windows_.first();
    const int64_t slots = first.items.size * first.corpus.packed.size;
    scratch_.take_together([&](Pieces& pieces) {
      scan_.units = pieces.take<float>(slots);
      scan_.squares = pieces.take<float>(slots);
      scan_.biases = pieces.take<float>(slots);
      if (softmin.search.query_labels.groups) scan_.groups = pieces.take<int64_t>(slots);
    });
    scan_.uses_wgmma = gpu_profile(device.index).has_wgmma;
  }

  void for_each(c10::function_ref<void(const cuda::SoftminWindow&)> visit) const {
    windows_.for_each(
        [&](const cuda::Window& window, Side side) {
          if (side == Side::Corpus) cuda::launch_pack_terms(scan_of(window), softmin_, device_);
        },
        [&](const cuda::Window& window) { visit(scan_of(window)); });
  }

 private:
  cuda::SoftminWindow scan_of(const cuda::Window& window) const {
    cuda::SoftminWindow scan = scan_;
    scan.window = window;
    scan.splits = tuning::splits_for(scan.tasks(), window.corpus.taken.size / cuda::kTileRows,
                                     device_.multiprocessors);
    return scan;
  }

  const Softmin<float>& softmin_;
  Windows windows_;
  Scratch scratch_;
  cuda::SoftminWindow scan_ = {};
  cuda::Device device_;
};

void sum_by_windows(const SoftminSums<float>& work, cuda::Device device) {
  SoftminWindows(work.softmin, {/*has_tiles=*/true}, device)
      .for_each([&](const cuda::SoftminWindow& scan) {
        Scratch scratch;
        auto* partials =
            scratch.take<SoftSum<float>>(scan.splits * scan.tasks() * cuda::kWindowQueryRows);
        cuda::launch_softmin_scan(scan, work.softmin, partials, device);
        cuda::launch_softmin_near(scan, work, partials, device);
      });
}

void add_window_gradients(const SoftminUpstream<float>& work, cuda::WindowGradients gradients,
                          cuda::Device device) {
  const bool is_for_rows = gradients.of_queries || gradients.of_corpus;
  if (is_for_rows && gradients.of_biases && work.softmin.search.metric == Metric::Euclidean) {
    add_window_gradients(work, {nullptr, nullptr, std::exchange(gradients.of_biases, nullptr)},
                         device);
  }
  WindowNeeds needs = {/*has_tiles=*/true};
  if (gradients.of_queries) needs.query = WindowNeeds::OfRows;
  if (gradients.of_biases) needs.corpus = WindowNeeds::OfWeights;
  if (gradients.of_corpus) needs.corpus = WindowNeeds::OfRows;
  SoftminWindows(work.softmin, needs, device).for_each([&](const cuda::SoftminWindow& scan) {
    cuda::launch_softmin_weights(scan, work, is_for_rows, device);
    cuda::launch_weighted_sums(scan.window, scan.uses_wgmma, device);
    cuda::launch_far_gradients(scan.window, gradients, device);
    cuda::launch_softmin_near_gradients(scan.window, work, gradients, device);
  });
}

template <class T>
bool goes_by_threads(const Softmin<T>& softmin) {
  return softmin.search.query.width <= cuda::kMaxThreadWidth;
}

template <class T>
int64_t cuda_splits(const Softmin<T>& softmin, Side side, cuda::Device device) {
  const int64_t multiprocessors = device.multiprocessors;
  return goes_by_threads(softmin) ? split_count(softmin, side, cuda::kSoftminThreads,
                                                cuda::kSoftminThreads, 24 * multiprocessors)
                                  : split_count(softmin, side, cuda::kWarpRows,
                                                4 * int64_t{cuda::kWarp}, 48 * multiprocessors);
}

}  // namespace

template <class T>
SplitSums<T> softmin_on_cuda(const Softmin<T>& softmin, const at::Tensor& like,
                             cuda::Device device) {
  if constexpr (std::is_same_v<T, float>) {
    if (tuning::softmin_uses_windows(softmin.all_pairs(), gpu_profile(device.index))) {
      SplitSums<T> sums(softmin, 1, like);
      sum_by_windows(sums.work, device);
      return sums;
    }
  }
  SplitSums<T> sums(softmin, cuda_splits(softmin, Side::Query, device), like);
  (goes_by_threads(softmin) ? cuda::launch_softmin_by_threads<T>
                            : cuda::launch_softmin_by_warps<T>)(sums.work, device);
  return sums;
}

template <class T>
void differentiate_softmin_on_cuda(const SoftminUpstream<T>& work, const SoftminTargets& targets,
                                   cuda::Device device) {
  const Softmin<T>& softmin = work.softmin;
  if constexpr (std::is_same_v<T, float>) {
    if (tuning::softmin_uses_windows(softmin.all_pairs(), gpu_profile(device.index))) {
      return add_window_gradients(
          work,
          {mutable_data_or_null<T>(targets.of_queries), mutable_data_or_null<T>(targets.of_corpus),
           mutable_data_or_null<T>(targets.of_biases)},
          device);
    }
  }
  differentiate_by_sides(
      work, targets, [&](Side side) { return cuda_splits(softmin, side, device); },
      [&](const SoftminGradient<T>& gradient) {
        (goes_by_threads(softmin) ? cuda::launch_softmin_gradient_by_threads<T>
                                  : cuda::launch_softmin_gradient_by_warps<T>)(gradient, device);
      });
}

TORCH_KNN_INSTANTIATE(softmin_on_cuda);
TORCH_KNN_INSTANTIATE(differentiate_softmin_on_cuda);

}  // namespace torch_knn
