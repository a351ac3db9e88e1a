#include "ops/index/recall.h"

#include <algorithm>
#include <cmath>

#include "kernels/common/random.h"
#include "ops/kmeans/lloyd.h"
#include "support/cuda_context.h"
#include "support/diagnostics.h"

namespace torch_knn {
namespace {

// An end that has no weight may be infinite.
double between(double first, double second, double share) {
  if (share <= 0 || first == second) return first;
  return share >= 1 ? second : first * (1 - share) + second * share;
}

}  // namespace

double checked_recall(double recall) {
  TORCH_CHECK(recall > 0 && recall <= 1, "recall must be above 0 and at most 1, got ", recall);
  return recall;
}

double RecallTable::at(int64_t k, double recall) const {
  if (!(recall <= kRecalls.back())) return kInfinity<double>;
  const size_t upper =
      std::max<size_t>(std::ranges::lower_bound(kRecalls, recall) - kRecalls.begin(), 1);
  const double misses = 1 - kRecalls.at(upper - 1);
  const double share =
      std::log((1 - recall) / misses) / std::log((1 - kRecalls.at(upper)) / misses);
  const auto of_count = [&](size_t count) {
    const size_t place = count * kRecalls.size() + upper;
    return between(values.at(place - 1), values.at(place), share);
  };
  const double decades = std::log10(static_cast<double>(std::max<int64_t>(k, 1)));
  if (decades <= 1) return between(of_count(0), of_count(1), decades);
  if (decades <= 2 || !(of_count(1) > 0 && of_count(2) > of_count(1))) {
    return between(of_count(1), of_count(2), decades - 1);
  }
  return of_count(2) * std::pow(std::min(of_count(2) / of_count(1), 10.0), decades - 2);
}

at::Tensor TrialQueries::draw(const at::Tensor& places, uint64_t key, int64_t scale) {
  return draw_rows(places.unsqueeze(1), scale * kRows, key).view(-1).to(at::kLong);
}

TrialQueries::TrialQueries(const at::Tensor& rows, const at::Tensor& places, Metric metric)
    : scale(rows.size(0) / kRows),
      own_places(at::constant_pad_nd(places, {0, scale * kFamilies * kFamilySize}, -1)) {
  // Neighbours in the sample may be alike, so these come from all over it.
  constexpr int64_t kStride = 123;
  const int64_t width = rows.size(1);
  const at::Tensor picks =
      (at::arange(scale * kFamilySize, places.options()).unsqueeze(1) * (kRows / kFamilySize) +
       at::arange(std::max<int64_t>(width, 8), places.options()) * kStride)
          .remainder(scale * kRows);
  const at::Tensor source = metric == Metric::Cosine ? unit_rows(rows) : rows;
  const at::Tensor eighths =
      source.index_select(0, picks.slice(1, 0, 8).flatten()).view({-1, 8, width}) / 8;
  // Each column comes from another row.
  const at::Tensor shuffled = source.gather(0, picks.slice(1, 0, width));
  const at::Tensor first = eighths.select(1, 0);
  const at::Tensor second = eighths.select(1, 1);
  if (metric == Metric::InnerProduct) {
    // Only a query's direction matters here, and these point where no row does.
    queries = at::cat({rows, -first, first - second, shuffled / 2 - shuffled.roll(17, 0) / 2});
  } else {
    queries = at::cat({rows, (first + second) * 4, eighths.sum(1), shuffled});
  }
}

TensorPair TrialQueries::among_others(const at::Tensor& distances, const at::Tensor& places) const {
  const at::Tensor is_past_own = places.slice(1, 0, -1).eq(own_places.unsqueeze(1)).cumsum(1).gt(0);
  const auto others = [&](const at::Tensor& all) {
    return at::where(is_past_own, all.slice(1, 1), all.slice(1, 0, -1));
  };
  return {others(distances), others(places)};
}

double TrialQueries::needed_by_rows(double recall, int64_t k, int64_t scale) {
  // About one standard error. A query's neighbours tend to be missed together, so they count as
  // four draws at most.
  const auto draws = static_cast<double>(scale * kRows * std::min<int64_t>(k, 4));
  return std::min(recall + std::sqrt(recall * (1 - recall) / draws), 1.0);
}

double TrialQueries::needed_by_family(double recall) {
  return std::min(1 - 1.4 * (1 - recall), 0.98);
}

double unmasked_rows(const IndexQueries& queries, int64_t rows) {
  constexpr uint64_t kSample = 256;
  const at::Tensor& mask = queries.id_mask;
  if (!mask.defined() || !mask.is_cpu() || mask.numel() == 0) return static_cast<double>(rows);
  const auto* values = mask.const_data_ptr<bool>();
  double count = 0;
  for (uint64_t i = 0; i < kSample; ++i) count += values[mix_bits(i) % mask.numel()] ? 1 : 0;
  return static_cast<double>(rows) * count / kSample;
}

tuning::IndexTimes times_for(const IndexQueries& queries) {
  const at::Tensor& rows = queries.rows;
  return {rows.is_cpu() ? std::nullopt : std::optional(gpu_profile(rows.device().index())),
          queries.size(), rows.size(1)};
}

bool is_worth_trying(double time, double exact_time, double share) {
  // A test that forces a path wants the index, however small.
  if (forced_path() != SearchPath::Auto) return std::isfinite(time);
  return time <= share * exact_time;
}

}  // namespace torch_knn
