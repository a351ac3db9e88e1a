#pragma once

// Each back end's part of the softmin operators.

#include "kernels/common/softmin/softmin.h"
#include "support/parallel_for.h"
#include "tuning/workspace.h"

namespace torch_knn {

// The running sums of all queries, in each of some splits.
template <class T>
struct SplitSums {
  Buffer<SoftSum<T>> buffer;
  SoftminSums<T> work;

  SplitSums(const Softmin<T>& softmin, int64_t splits, const at::Tensor& like)
      : buffer(like, splits * softmin.search.query.rows), work{softmin, splits, buffer.data()} {}
};

// Zeros to add to. Each is undefined if it is not wanted.
struct SoftminTargets {
  at::Tensor of_queries;
  at::Tensor of_corpus;
  at::Tensor of_biases;
};

// Enough splits to give `wanted` tasks of `own_rows`, if the other side has a step for each.
template <class T>
int64_t split_count(const Softmin<T>& softmin, Side side, int64_t own_rows, int64_t step,
                    int64_t wanted) {
  const Partition& own = softmin.parts(side);
  // A ragged batch may have nearly all its rows in one item.
  const int64_t tasks = own.ptr ? ceil_div(own.max_size, own_rows) : own.block_count(own_rows);
  // In backward, each split has a whole gradient.
  const TypedRows<T>& rows = softmin.rows(side);
  const int64_t fitting =
      tuning::kWorkspaceBytes / (rows.rows * (rows.width + 1) * int64_t{sizeof(T)});
  const int64_t steps = ceil_div(softmin.parts(opposite(side)).max_size, step);
  return std::max<int64_t>(1, std::min({wanted / tasks, steps, fitting}));
}

template <class T>
T* mutable_data_or_null(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.mutable_data_ptr<T>() : nullptr;
}

// Calls run(gradient) for each side that is wanted, with splits_of(side) splits, and adds them up.
template <class T, class Splits, class Run>
void differentiate_by_sides(const SoftminUpstream<T>& work, const SoftminTargets& targets,
                            const Splits& splits_of, const Run& run) {
  for (const Side side : {Side::Query, Side::Corpus}) {
    const std::array totals = side == Side::Query
                                  ? std::array{targets.of_queries, at::Tensor()}
                                  : std::array{targets.of_corpus, targets.of_biases};
    if (!totals[0].defined() && !totals[1].defined()) continue;
    const int64_t splits = splits_of(side);
    std::array parts = totals;
    for (at::Tensor& part : parts) {
      if (splits > 1 && part.defined()) part = part.new_zeros({splits, part.numel()});
    }
    run(SoftminGradient<T>{work, side, splits, mutable_data_or_null<T>(parts[0]),
                           mutable_data_or_null<T>(parts[1])});
    for (size_t i = 0; splits > 1 && i < parts.size(); ++i) {
      if (!parts[i].defined()) continue;
      parallel_for(parts[i], totals[i].numel(), splits,
                   AddSplits<T>{parts[i].template const_data_ptr<T>(), splits, totals[i].numel(),
                                totals[i].template mutable_data_ptr<T>()});
    }
  }
}

template <class T>
SplitSums<T> softmin_on_cpu(const Softmin<T>& softmin, const at::Tensor& like);
template <class T>
void differentiate_softmin_on_cpu(const SoftminUpstream<T>& work, const SoftminTargets& targets);

template <class T>
SplitSums<T> softmin_on_cuda(const Softmin<T>& softmin, const at::Tensor& like,
                             cuda::Device device);
template <class T>
void differentiate_softmin_on_cuda(const SoftminUpstream<T>& work, const SoftminTargets& targets,
                                   cuda::Device device);

}  // namespace torch_knn
