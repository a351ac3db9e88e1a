#pragma once

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <memory_resource>

#include "kernels/common/items.h"
#include "kernels/cpu/simd.h"

namespace torch_knn {

// Follows PyTorch's own choice, and so ATEN_CPU_CAPABILITY.
inline cpu::InstructionSet instruction_set() {
  static const cpu::InstructionSet chosen = [] {
    const std::string name = at::get_cpu_capability();
    if (name == "AVX512") return cpu::InstructionSet::Avx512;
    return name == "AVX2" ? cpu::InstructionSet::Avx2 : cpu::InstructionSet::Baseline;
  }();
  return chosen;
}

// Lends kernels PyTorch's allocator, whose blocks start on a cache line.
class CpuScratch : public std::pmr::memory_resource {
  void* do_allocate(size_t bytes, size_t /*alignment*/) override {
    return c10::GetDefaultCPUAllocator()->raw_allocate(bytes);
  }

  void do_deallocate(void* block, size_t /*bytes*/, size_t /*alignment*/) override {
    c10::GetDefaultCPUAllocator()->raw_deallocate(block);
  }

  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
};

// About how many operations are worth a thread.
inline constexpr int64_t kParallelGrain = 32768;

// Calls body(span) on even shares of the rows, each worth a thread. `row_cost` is in elements.
template <class Body>
void parallel_rows(int64_t rows, int64_t row_cost, const Body& body) {
  at::parallel_for(0, rows, ceil_div(kParallelGrain, std::max<int64_t>(row_cost, 1)),
                   [&](int64_t begin, int64_t end) { body(Span{begin, end - begin}); });
}

// Calls body(task) for tasks of uneven cost: a free thread takes the next. An exception in one
// cancels those that have not begun.
template <class Body>
void parallel_tasks(int64_t count, const Body& body) {
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, std::min<int64_t>(count, at::get_num_threads()), 1, [&](int64_t, int64_t) {
    const auto cancel = c10::make_scope_exit([&] { next = count; });
    for (int64_t task = next++; task < count; task = next++) body(task);
  });
}

}  // namespace torch_knn
