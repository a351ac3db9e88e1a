// Where rows are too few to fill the GPU they are split, and further passes select among the
// results.

#include "ops/select/cuda_select.h"

#include <algorithm>
#include <cmath>

#include "kernels/cuda/select/select.h"
#include "support/parallel_for.h"
#include "tuning/workspace.h"

namespace torch_knn {
namespace {

constexpr int64_t kWarpsToFill = 32;
constexpr int64_t kLeastValuesPerWarp = 2048;
constexpr int64_t kLeastValuesPerBlock = 16384;

// The sort of ATen holds up to 64 bytes for each.
constexpr int64_t kSortedValues = tuning::workspace_share(2, 3) / 64;

template <class T>
struct PassPlan {
  Scratch scratch;
  cuda::SelectPass<T> pass;

  PassPlan(int64_t rows, int64_t splits, cuda::SelectorSpace<T> space, const Output<T>& output)
      : pass{rows, std::max<int64_t>(splits, 1), space,
             splits > 1 ? scratch.take<Candidate<T>>(rows * splits * space.k) : nullptr, output} {}

  cuda::CandidateRows<T> results() const { return {pass.partials, pass.splits * pass.space.k}; }
};

template <class Source>
auto pass_over(const Source& source) {
  return [&source](const auto& pass, cuda::Device device) {
    cuda::launch_warp_select(source, pass, device);
  };
}

template <class Source, class T>
void pass_in_bands(const Source& source, const cuda::SelectPass<T>& pass, cuda::Device device) {
  cuda::Bands<T> bands(pass.space.k);
  const int64_t blocks = band_blocks(pass.rows * pass.splits,
                                     bands.scratch_per_block() * sizeof(Candidate<T>), device);
  Scratch scratch;
  bands.scratch = scratch.take<Candidate<T>>(blocks * bands.scratch_per_block());
  cuda::launch_band_select(source, pass, bands, blocks, device);
}

template <class Source, class T>
// NOLINTNEXTLINE(misc-no-recursion)
void select_by_blocks(const Source& source, int64_t rows, int64_t length, const Output<T>& output) {
  const cuda::Device device = current_device();
  const cuda::SelectorSpace<T> space(output.k, length);
  const int64_t threads_per_row = kWarpsToFill * cuda::kWarp * device.multiprocessors / rows;
  const cuda::SelectorBlock<T> block(space.k, std::min(threads_per_row, length / 32));
  // At this many, the two passes take equally long.
  const int64_t balanced = std::llround(std::sqrt(static_cast<double>(length) / space.k));
  const PassPlan<T> plan(
      rows,
      std::min({threads_per_row / block.threads,
                length / std::max(kLeastValuesPerBlock, 8 * int64_t{space.k}), balanced}),
      space, output);
  space.k <= cuda::kMaxBlockK<T> ? cuda::launch_block_select(source, plan.pass, block, device)
                                 : pass_in_bands(source, plan.pass, device);
  if (plan.pass.splits > 1) select_by_blocks(plan.results(), rows, plan.results().length, output);
}

template <class T>
void select_by_sorting(const ValueRows<T>& values, int64_t rows, const Output<T>& output) {
  const int64_t step = std::max<int64_t>(kSortedValues / values.columns, 1);
  for (int64_t first = 0; first < rows; first += step) {
    const int64_t count = std::min(step, rows - first);
    const at::Tensor ranks = at::empty(
        {count, values.columns}, at::device(at::kCUDA).dtype(c10::CppTypeToScalarType<T>::value));
    parallel_for(ranks, ranks.numel(), 1,
                 cuda::RankValues<T>{values, first, ranks.mutable_data_ptr<T>()});
    const auto [sorted, order] = ranks.sort(std::optional<bool>(true), 1, false);
    parallel_for(ranks, count * output.k, 1,
                 cuda::WriteSorted<T>{sorted.template const_data_ptr<T>(),
                                      order.template const_data_ptr<int64_t>(), values.columns,
                                      output.from_row(first)});
  }
}

}  // namespace

int64_t band_blocks(int64_t rows, int64_t bytes_per_block, cuda::Device device) {
  return std::clamp<int64_t>(tuning::workspace_share(1, 4) / bytes_per_block, 1,
                             std::min(rows, int64_t{2} * device.multiprocessors));
}

template <class T>
// NOLINTNEXTLINE(misc-no-recursion)
void select_in_splits(const FirstPass<T>& first, int64_t rows, int64_t length, int64_t splits,
                      const Output<T>& output) {
  const PassPlan<T> plan(rows, splits, cuda::SelectorSpace<T>(output.k, length), output);
  first(plan.pass, current_device());
  if (plan.pass.splits == 1) return;
  const cuda::CandidateRows<T> results = plan.results();
  select_by_warps<T>(pass_over(results), rows, results.length, 1, output);
}

template <class T>
// NOLINTNEXTLINE(misc-no-recursion)
void select_by_warps(const FirstPass<T>& first, int64_t rows, int64_t length, int64_t cost,
                     const Output<T>& output) {
  const int64_t least_split =
      std::max({kLeastValuesPerWarp / std::max<int64_t>(cost, 4), int64_t{cuda::kWarp},
                (cost > 16 ? 2 : 8) * std::min(output.k, length)});
  const int64_t to_fill = kWarpsToFill * current_device().multiprocessors / rows;
  select_in_splits(first, rows, length, std::min(to_fill, length / least_split), output);
}

template <class T>
void select_on_cuda(const ValueRows<T>& values, int64_t rows, const Output<T>& output) {
  const int64_t k = std::min(output.k, values.columns);
  // A block sorts its bands one after another, where a sort of few values has the whole GPU.
  const bool is_sorted_sooner = k > 4 * cuda::kMaxBlockK<T> && rows * values.columns <= 1 << 21;
  if (k <= cuda::kWarp) {
    select_by_warps<T>(pass_over(values), rows, values.columns, 1, output);
  } else if (k <= cuda::kMaxBlockK<T> || (k <= cuda::kMaxBandedK<T> && !is_sorted_sooner)) {
    select_by_blocks(values, rows, values.columns, output);
  } else {
    select_by_sorting(values, rows, output);
  }
}

TORCH_KNN_INSTANTIATE(select_on_cuda);
TORCH_KNN_INSTANTIATE(select_by_warps);
TORCH_KNN_INSTANTIATE(select_in_splits);

}  // namespace torch_knn
