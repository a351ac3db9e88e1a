#pragma once

// Scattered accesses to a large CPU tensor mostly wait for address translation. Huge pages spare
// that, but Linux often grants them only on request, before the memory is first written.

#include <sys/mman.h>

#include <memory>

#include "support/aten.h"

namespace torch_knn {

// Returns `unwritten`, which must be contiguous.
inline at::Tensor with_huge_pages(at::Tensor unwritten) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kPageBytes = 2 << 20;
  void* first = unwritten.mutable_data_ptr();
  size_t bytes = unwritten.nbytes();
  if (unwritten.is_cpu() && std::align(kPageBytes, kPageBytes, first, bytes) != nullptr) {
    // A refusal costs only speed.
    madvise(first, bytes / kPageBytes * kPageBytes, MADV_HUGEPAGE);
  }
#endif
  return unwritten;
}

}  // namespace torch_knn
