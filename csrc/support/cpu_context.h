#pragma once

#include <ATen/Version.h>
#include <c10/core/CPUAllocator.h>

#include <memory_resource>

#include "kernels/cpu/core/simd.h"
#include "support/parallel.h"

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

}  // namespace torch_knn
