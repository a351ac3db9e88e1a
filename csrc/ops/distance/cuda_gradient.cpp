#include <ATen/Context.h>

#include "kernels/cuda/distance/pairs.h"
#include "kernels/cuda/distance/pairwise.h"
#include "ops/distance/back_ends.h"
#include "ops/distance/cuda_windows.h"
#include "support/batch_layout.h"
#include "support/grouping.h"
#include "tuning/window_plan.h"

namespace torch_knn {
namespace {

constexpr int64_t kGradientBlocksPerMultiprocessor = 8;
constexpr int64_t kLeastRowsPerSplit = 128;

template <class T>
void differentiate_pairwise(const PairGradients<T>& work, Side side, cuda::Device device) {
  const Items& items = work.pairs.items;
  const bool is_query = side == Side::Query;
  const TypedRows<T>& own = work.pairs.side(side);
  const int64_t part_size = is_query ? items.output.max_size : work.pairs.k;
  const int64_t parts = own.rows / part_size;
  at::Tensor items_by_part;
  if (const int64_t* table = is_query ? items.query_parts : items.corpus_parts) {
    items_by_part =
        view_of(table, {items.output.count}, at::kLong).argsort(/*stable=*/true, 0, false);
  }
  const int64_t wanted = kGradientBlocksPerMultiprocessor * device.multiprocessors /
                         cuda::gradient_blocks(parts, part_size, own.width);
  const int64_t splits =
      std::max<int64_t>(1, std::min(wanted, work.pairs.count() / own.rows / kLeastRowsPerSplit));
  const at::Tensor total =
      view_of(work.gradient(side), {own.rows * own.width}, c10::CppTypeToScalarType<T>::value);
  const at::Tensor partials = at::empty({splits, total.numel()}, total.options());
  cuda::launch_pairwise_gradient<T>({work, side, parts, data_or_null<int64_t>(items_by_part),
                                     splits, partials.mutable_data_ptr<T>()},
                                    device);
  total.add_(splits == 1 ? partials[0] : partials.sum(0));
}

void differentiate_by_windows(const PairGradients<float>& work, cuda::Device device) {
  const auto sums_for = [](const float* gradient) {
    return gradient ? WindowNeeds::OfRows : WindowNeeds::None;
  };
  const bool uses_wgmma = gpu_profile(device.index).has_wgmma;
  const Windows windows(
      work.pairs,
      {/*has_tiles=*/false, sums_for(work.query_gradient), sums_for(work.corpus_gradient)}, device);
  windows.for_each([](const cuda::Window&, Side) {},
                   [&](const cuda::Window& window) {
                     cuda::launch_pairwise_weights(window, work, device);
                     cuda::launch_weighted_sums(window, uses_wgmma, device);
                     cuda::launch_far_gradients(
                         window, {work.query_gradient, work.corpus_gradient, nullptr}, device);
                     cuda::launch_pairwise_near(window, work, device);
                   });
}

template <class T>
void differentiate_in_order(const PairGradients<T>& work, Side side, cuda::Device device) {
  const at::Tensor owners = at::empty({work.pairs.count()}, at::device(at::kCUDA).dtype(at::kLong));
  cuda::launch_for(cuda::FindOwners<T>{work.pairs, side, owners.mutable_data_ptr<int64_t>()},
                   owners.numel(), device);
  const Grouping grouping(owners, work.pairs.side(side).rows);
  cuda::launch_gather_gradient(work, side, grouping.partition(),
                               grouping.order.const_data_ptr<int64_t>(), device);
}

}  // namespace

template <class T>
void differentiate_on_cuda(const PairGradients<T>& work, cuda::Device device) {
  if (work.pairs.indices && !at::globalContext().deterministicAlgorithms()) {
    return cuda::launch_scatter_gradients(work, device);
  }
  if constexpr (std::is_same_v<T, float>) {
    if (!work.pairs.indices &&
        tuning::gradient_uses_windows(work.pairs, gpu_profile(device.index))) {
      return differentiate_by_windows(work, device);
    }
  }
  for (const Side side : {Side::Query, Side::Corpus}) {
    if (!work.gradient(side)) continue;
    (work.pairs.indices ? differentiate_in_order<T> : differentiate_pairwise<T>)(work, side,
                                                                                 device);
  }
}

TORCH_KNN_INSTANTIATE(differentiate_on_cuda);

}  // namespace torch_knn
