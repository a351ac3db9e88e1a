#include "support/grouping.h"

#include "kernels/cuda/core/grouping.h"
#include "support/cuda_context.h"

namespace torch_knn {
namespace {

// Generic, so that a build for the CPU never instantiates it.
void group_on_cuda(const at::Tensor& labels, const Grouping& grouping, auto device) {
  cuda::GroupingSort sort = {};
  sort.count = static_cast<int>(labels.numel());
  sort.groups = static_cast<int>(grouping.offsets.numel() - 1);
  sort.scratch_bytes = cuda::grouping_scratch_bytes(sort);
  Scratch scratch;
  scratch.take_together([&](Pieces& pieces) {
    for (uint32_t*& keys : sort.keys) keys = pieces.take<uint32_t>(sort.count);
    for (int*& places : sort.places) places = pieces.take<int>(sort.count);
    sort.scratch = pieces.take<char>(static_cast<int64_t>(sort.scratch_bytes));
  });
  const auto launch = [&](const auto* values) {
    cuda::launch_grouping(sort, values, grouping.order.mutable_data_ptr<int64_t>(),
                          grouping.offsets.mutable_data_ptr<int64_t>(), device);
  };
  if (labels.scalar_type() == at::kInt) return launch(labels.const_data_ptr<int32_t>());
  launch(labels.to(at::kLong).const_data_ptr<int64_t>());
}

}  // namespace

Grouping::Grouping(const at::Tensor& labels, int64_t groups) {
  if (labels.is_cuda() && std::max(labels.numel(), groups) < kLargest<int32_t>) {
    order = at::empty({labels.numel()}, labels.options().dtype(at::kLong));
    offsets = at::empty({groups + 1}, order.options());
    on_cuda([&](auto device) { group_on_cuda(labels.contiguous(), *this, device); });
    return;
  }
  // A radix sort takes a pass for each byte.
  at::ScalarType dtype = groups < kLargest<int32_t> ? at::kInt : at::kLong;
  if (groups < kLargest<int16_t>) dtype = at::kShort;
  at::Tensor sorted;
  std::tie(sorted, order) = labels.flatten().to(dtype).sort(std::optional<bool>(true), 0, false);
  offsets = at::searchsorted(sorted, at::arange(groups + 1, sorted.options()));
}

}  // namespace torch_knn
