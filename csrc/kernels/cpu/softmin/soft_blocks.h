#pragma once

// A softmin on the CPU, a block of pairs at a time.

#include "kernels/common/softmin/softmin.h"
#include "kernels/cpu/distance/pair_blocks.h"

namespace torch_knn::cpu {

// One thread's buffers. A task is a block of one side's rows, against a split of the other side's.
template <class T>
class SoftBlocks {
 public:
  // `centres` has one for each item, or is null under the inner product.
  SoftBlocks(const Softmin<T>& softmin, Side side, int64_t splits, const T* centres,
             InstructionSet instructions, std::pmr::memory_resource* memory);

  void sum(int64_t task, SoftSum<T>* sums);
  void add_gradient(int64_t task, const SoftminGradient<T>& work);

 private:
  // Calls visit() for each block of others, with its distances and costs filled in.
  template <class Visit>
  void for_each_block(int64_t task, const Visit& visit);

  void fill_costs(int64_t own_offset, int64_t other_offset);

  const Softmin<T>& softmin_;
  Side side_;
  int64_t splits_;
  int64_t block_side_;
  const T* centres_;
  InstructionSet instructions_;
  PairBlocks<T> blocks_;
  // As [other][own].
  std::pmr::vector<T> distances_;
  std::pmr::vector<T> costs_;
};

}  // namespace torch_knn::cpu
