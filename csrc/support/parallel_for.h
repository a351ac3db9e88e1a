#pragma once

// Runs a portable kernel (kernels/common/parallel_for.h) on the device of a tensor, which must be
// current.

#include <algorithm>

#include "kernels/common/parallel_for.h"
#include "support/cpu_context.h"
#include "support/cuda_context.h"

namespace torch_knn {

// Uninitialised memory for `count` values, on the device of `like`.
template <class T>
class Buffer {
 public:
  Buffer(const at::Tensor& like, int64_t count)
      : bytes_(at::empty({count * int64_t{sizeof(T)}}, like.options().dtype(at::kByte))) {}

  T* data() const { return static_cast<T*>(bytes_.mutable_data_ptr()); }

  // Waits for the device.
  T read_first() const {
    const at::Tensor copy = bytes_.narrow(0, 0, sizeof(T)).cpu();
    return *static_cast<const T*>(copy.const_data_ptr());
  }

 private:
  at::Tensor bytes_;
};

template <class Kernel, class... Team>
void parallel_for_on_cpu(int64_t count, int64_t cost, const Kernel& kernel, Team... team) {
  const int64_t run = ceil_div(kParallelGrain, std::max<int64_t>(cost, 1));
  parallel_tasks(ceil_div(count, run), [&](int64_t task) {
    // A copy of its own tells the compiler that the kernel's stores leave it unchanged.
    const Kernel own = kernel;
    const int64_t end = std::min(count, (task + 1) * run);
    for (int64_t item = task * run; item < end; ++item) own(item, team...);
  });
}

// `cost` is the rough number of operations in one item.
template <class Kernel>
void parallel_for(const at::Tensor& like, int64_t count, int64_t cost, const Kernel& kernel) {
  if (like.is_cpu()) return parallel_for_on_cpu(count, cost, kernel);
  on_cuda([&](auto device) { cuda::launch_for(kernel, count, device); });
}

// For a kernel whose operator() also takes a team.
template <class Kernel>
void parallel_for_teams(const at::Tensor& like, int64_t count, int64_t cost, const Kernel& kernel) {
  if (like.is_cpu()) return parallel_for_on_cpu(count, cost, kernel, OneThread{});
  on_cuda([&](auto device) { cuda::launch_teams(kernel, count, device); });
}

template <class Kernel>
void parallel_reduce(const at::Tensor& like, int64_t count, const Kernel& kernel) {
  using Total = typename Kernel::Total;
  if (like.is_cpu()) {
    constexpr int64_t kRun = 1024;
    const int64_t runs = ceil_div(count, kRun);
    const Buffer<Total> parts(like, runs);
    parallel_tasks(runs, [&](int64_t run) {
      Total part;
      const int64_t end = std::min(count, (run + 1) * kRun);
      for (int64_t item = run * kRun; item < end; ++item) part.add(kernel(item));
      parts.data()[run] = part;
    });
    Total total;
    for (int64_t run = 0; run < runs; ++run) total.add(parts.data()[run]);
    kernel.finish(total);
    return;
  }
  const Buffer<Total> parts(like, cuda::kMaxReductionParts);
  on_cuda([&](auto device) { cuda::launch_reduction(kernel, count, parts.data(), device); });
}

// Keeps a loop of launches from running far ahead of the GPU, where it could be neither followed
// nor stopped.
class DevicePace {
 public:
  // `step_cost` is the rough number of operations in a step.
  DevicePace(const at::Tensor& like, int64_t step_cost)
      : interval_(like.is_cpu() ? 0 : std::clamp<int64_t>(kCostAhead / (step_cost + 1), 1, 256)) {}

  // Now and then, waits for the steps that are done so far.
  bool has_caught_up(int64_t steps) const {
    if (interval_ == 0) return true;
    if (steps % interval_ != 0) return false;
    on_cuda([](auto device) { wait_for(device); });
    return true;
  }

 private:
  static constexpr int64_t kCostAhead = 30'000'000'000;

  int64_t interval_;
};

}  // namespace torch_knn
