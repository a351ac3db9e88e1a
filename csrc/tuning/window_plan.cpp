#include "tuning/window_plan.h"

#include <algorithm>
#include <cmath>

#include "kernels/cuda/distance/window.h"
#include "tuning/workspace.h"

namespace torch_knn::tuning {
namespace {

// Larger windows would save only launches.
constexpr int64_t kWeightBytes = workspace_share(1, 12);
constexpr int64_t kBitBytes = workspace_share(1, 24);
constexpr int64_t kSumBytes = workspace_share(1, 4);
// For the packed rows of a window of several items, or for its queries.
constexpr int64_t kPackedBytes = workspace_share(1, 4);

constexpr int64_t kLeastWindowWidth = 17;
constexpr int64_t kLeastWindowSide = 64;

// The size of the fewest equal runs of at most `most`, which is a multiple of `step`.
int64_t even_run(int64_t total, int64_t most, int64_t step) {
  const int64_t limit = std::max(most / step, int64_t{1}) * step;
  return round_up(ceil_div(total, ceil_div(total, limit)), step);
}

bool can_use_windows(const Pairs<float>& pairs, const DeviceProfile& gpu) {
  const int64_t width = pairs.query.width;
  return pairs.metric.is_product() && !pairs.items.output.ptr && width >= kLeastWindowWidth &&
         width <= cuda::kMaxSplitWidth &&
         std::min(pairs.items.output.max_size, pairs.k) >= kLeastWindowSide && gpu.has_mma &&
         gpu.shared_bytes >=
             std::max(cuda::kSplitFp16Stages.shared_bytes, cuda::kScanStages.shared_bytes);
}

double terms_in_item(const Pairs<float>& pairs) {
  return static_cast<double>(pairs.items.output.max_size) * static_cast<double>(pairs.k) *
         static_cast<double>(pairs.query.width);
}

bool is_broadcast(const Items& items) { return items.query_parts || items.corpus_parts; }

}  // namespace

WindowSize window_size(const Pairs<float>& pairs, bool has_weights) {
  constexpr int64_t kFloat = sizeof(float);
  const int64_t columns = round_up(pairs.query.width, cuda::kTileRows);
  const int64_t most_pairs =
      has_weights ? std::min(kWeightBytes / kFloat,
                             kSumBytes / (2 * columns * kFloat) * cuda::kMostSummedRows)
                  : 8 * kBitBytes;
  // A packed value takes up to 6 bytes in tiles, 4 transposed and 4 in sums.
  const int64_t most_slots = kPackedBytes / (14 * columns);
  const int64_t n = round_up(pairs.items.output.max_size, cuda::kWindowQueryRows);
  const int64_t m = round_up(pairs.k, cuda::kTileRows);
  const auto side = static_cast<int64_t>(std::sqrt(static_cast<double>(most_pairs)));
  const int64_t queries =
      even_run(n, std::min(most_pairs / std::min(m, side), most_slots), cuda::kWindowQueryRows);
  const int64_t most_rows =
      has_weights ? std::min(most_pairs / queries, most_slots) : most_pairs / queries;
  const int64_t rows = even_run(m, most_rows, cuda::kTileRows);
  // Items that share rows would add to one gradient at once.
  if (queries < n || rows < m || is_broadcast(pairs.items)) return {1, queries, rows};
  return {
      even_run(pairs.items.output.count, std::min(most_pairs / (n * m), most_slots / (n + m)), 1),
      queries, rows};
}

bool gradient_uses_windows(const Pairs<float>& pairs, const DeviceProfile& gpu) {
  // With fewer terms in a window, its launches cost more than its products save.
  constexpr double kLeastTerms = 1 << 27;
  return can_use_windows(pairs, gpu) &&
         terms_in_item(pairs) * static_cast<double>(window_size(pairs, true).items) >= kLeastTerms;
}

bool softmin_uses_windows(const Pairs<float>& pairs, const DeviceProfile& gpu) {
  // With fewer, most of a window would be padding.
  constexpr int64_t kLeastPairs = 1 << 14;
  return can_use_windows(pairs, gpu) && pairs.items.output.max_size * pairs.k >= kLeastPairs;
}

int splits_for(int64_t tasks, int64_t turns, int multiprocessors) {
  // Starting a task costs about half a turn.
  const auto half_turns = [&](int64_t splits) {
    return ceil_div(tasks * splits, multiprocessors) * (2 * ceil_div(turns, splits) + 1);
  };
  const int64_t most = std::min(turns, ceil_div(int64_t{4} * multiprocessors, tasks));
  int best = 1;
  for (int splits = 2; splits <= most; ++splits) {
    if (half_turns(splits) < half_turns(best)) best = splits;
  }
  return best;
}

}  // namespace torch_knn::tuning
