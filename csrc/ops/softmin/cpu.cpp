#include <memory>

#include "kernels/cpu/softmin/soft_blocks.h"
#include "ops/distance/back_ends.h"
#include "ops/softmin/back_ends.h"

namespace torch_knn {
namespace {

// Not the number of threads, on which no result may depend.
constexpr int64_t kWantedCpuTasks = 64;

template <class T>
int64_t cpu_splits(const Softmin<T>& softmin, Side side) {
  const int64_t rows = cpu::block_side(softmin.search.query.width);
  return split_count(softmin, side, rows, rows, kWantedCpuTasks);
}

// Calls body(blocks, task).
template <class T, class Body>
void for_each_cpu_task(const Softmin<T>& softmin, Side side, int64_t splits, const Body& body) {
  const CpuCentres<T> centres(softmin.all_pairs());
  CpuScratch memory;
  parallel_tasks_with(
      softmin.parts(side).block_count(cpu::block_side(softmin.search.query.width)) * splits,
      [&] {
        return cpu::SoftBlocks<T>(softmin, side, splits, centres.of(0), instruction_set(), &memory);
      },
      body);
}

}  // namespace

template <class T>
SplitSums<T> softmin_on_cpu(const Softmin<T>& softmin, const at::Tensor& like) {
  SplitSums<T> sums(softmin, cpu_splits(softmin, Side::Query), like);
  const SoftminSums<T>& work = sums.work;
  std::uninitialized_fill_n(work.sums, work.splits * softmin.search.query.rows, SoftSum<T>{});
  for_each_cpu_task(softmin, Side::Query, work.splits,
                    [&](cpu::SoftBlocks<T>& blocks, int64_t task) { blocks.sum(task, work.sums); });
  return sums;
}

template <class T>
void differentiate_softmin_on_cpu(const SoftminUpstream<T>& work, const SoftminTargets& targets) {
  differentiate_by_sides(
      work, targets, [&](Side side) { return cpu_splits(work.softmin, side); },
      [&](const SoftminGradient<T>& gradient) {
        for_each_cpu_task(
            work.softmin, gradient.side, gradient.splits,
            [&](cpu::SoftBlocks<T>& blocks, int64_t task) { blocks.add_gradient(task, gradient); });
      });
}

TORCH_KNN_INSTANTIATE(softmin_on_cpu);
TORCH_KNN_INSTANTIATE(differentiate_softmin_on_cpu);

}  // namespace torch_knn
