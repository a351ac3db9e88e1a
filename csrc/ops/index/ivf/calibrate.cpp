#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/common/index/ivf/calibration.h"
#include "ops/index/ivf/search.h"
#include "ops/index/ivf/spill.h"
#include "ops/index/ivf/train.h"
#include "support/parallel_for.h"

namespace torch_knn::ivf {
namespace {

constexpr auto kCounts = RecallTable::kCounts;
constexpr auto kCountLevels = static_cast<int64_t>(kCounts.size());
// Of a query's k neighbours, this many are looked at.
constexpr int64_t kCasesPerCount = 10;
// The share of queries for which the guess is enough, so that they need no second round.
constexpr double kGuessQuantile = 0.98;
// So many rows tell how much is read.
constexpr int64_t kReadingRows = 80;

// Rows spill where clusters are weak. There the last neighbours lie in many lists, and the chance
// errors of a small trial can double what searches read.
int64_t trial_scale(const Index& index, const Header& header) {
  constexpr int64_t kRowsPerScale = 16'384;
  return index.spills() ? std::clamp<int64_t>(header.size / kRowsPerScale, 1, 8) : 1;
}

TrialQueries trial_queries(const Index& index, const Header& header) {
  const at::Tensor held = header.size == header.used
                              ? at::arange(header.size, index.slot_ids.options())
                              : index.slot_ids.ge(0).nonzero().view(-1);
  TORCH_CHECK(held.numel() == header.size, "the index is inconsistent: its header counts ",
              header.size, " rows, and it holds ", held.numel());
  const at::Tensor slots =
      TrialQueries::draw(held, derive_key(header.seed, 4), trial_scale(index, header));
  return {index.decode(slots, index.lists_of(slots)), slots, index.kind.metric};
}

// Some values for each k, sorted, on the CPU.
class Distribution {
 public:
  explicit Distribution(const at::Tensor& by_query)
      : sorted_(std::get<0>(by_query.transpose(0, 1).flatten(1).sort()).cpu()) {}

  // NaN, which sorts last, counts as infinite.
  double quantile(size_t count, double share) const {
    const int64_t size = sorted_.size(1);
    const auto place = static_cast<int64_t>(share * static_cast<double>(size));
    const float value =
        sorted_.accessor<float, 2>()[static_cast<int64_t>(count)][std::min(place, size - 1)];
    return std::isnan(value) ? kInfinity<double> : value;
  }

 private:
  at::Tensor sorted_;
};

// For each query and k: some of the k nearest rows, and the k-th one's distance.
struct Cases {
  at::Tensor places;
  at::Tensor kth_distances;

  // From the distances and places of one more than the most neighbours.
  Cases(const TrialQueries& trial, const at::Tensor& all_distances, const at::Tensor& all_places) {
    const auto [distances, others] = trial.among_others(all_distances, all_places);
    const int64_t queries = others.size(0);
    Tensors chosen;
    Tensors kths;
    for (const int64_t k : kCounts) {
      const int64_t step = ceil_div(k, kCasesPerCount);
      chosen.push_back(others.slice(1, step / 2, k, step).expand({queries, kCasesPerCount}));
      kths.push_back(distances.slice(1, k - 1, k).expand({queries, kCasesPerCount}));
    }
    places = at::stack(chosen, 1);
    kth_distances = at::stack(kths, 1);
  }
};

// Gives the breadths and the guesses. `lists` are those of the cases' rows.
Calibration measure_needs(const Index& index, const TrialQueries& trial, const Cases& cases,
                          const at::Tensor& lists) {
  Calibration result;
  const CentroidDistances centroids(index, trial.queries);
  const at::Tensor seconds =
      index.spills()
          ? index.factor_bits[-1].take(cases.places).clamp(0, index.n_lists() - 1).to(at::kLong)
          : at::Tensor();
  const at::Tensor& kths = cases.kth_distances;
  const at::Tensor breadths = at::empty(kths.sizes(), kths.options());
  const at::Tensor relatives = at::empty(kths.sizes(), kths.options());
  parallel_for_teams(kths, kths.numel(), 4 * index.n_lists(),
                     MeasureNeeds{{index.store(), index.kind.metric, centroids.table(),
                                   kCountLevels * kCasesPerCount},
                                  lists.const_data_ptr<int64_t>(),
                                  data_or_null<int64_t>(seconds),
                                  kths.const_data_ptr<float>(),
                                  breadths.mutable_data_ptr<float>(),
                                  relatives.mutable_data_ptr<float>()});

  // A query with a ratio of 0 over 0 has its neighbours on its centroid.
  const Distribution guesses(trial.of_rows(relatives).slice(2, 0, 1).nan_to_num());
  result.relative_guess.fill(
      [&](size_t count, double /*recall*/) { return guesses.quantile(count, kGuessQuantile); });
  const Distribution of_rows(trial.of_rows(breadths));
  std::vector<Distribution> of_families;
  of_families.reserve(TrialQueries::kFamilies);
  for (int64_t family = 0; family < TrialQueries::kFamilies; ++family) {
    of_families.emplace_back(trial.of_family(breadths, family));
  }
  result.breadth.fill([&](size_t count, double recall) {
    double breadth = of_rows.quantile(
        count, TrialQueries::needed_by_rows(recall, kCounts.at(count), trial.scale));
    for (const Distribution& of_family : of_families) {
      breadth =
          std::max(breadth, of_family.quantile(count, TrialQueries::needed_by_family(recall)));
    }
    return breadth;
  });
  return result;
}

Calibration needs_of_stored(const Index& index, const Header& header, const TrialQueries& trial) {
  const Found found = search_exactly(
      {.index = index, .header = header, .queries = {trial.queries}, .spares_memory = true},
      kCounts.back() + 1);
  const Cases cases(trial, found.distances, found.places);
  return measure_needs(index, trial, cases, index.lists_of(cases.places));
}

Calibration needs_of_originals(const Index& index, const Header& header, const at::Tensor& rows) {
  const at::Tensor numbers = TrialQueries::draw(at::arange(rows.size(0), index.slot_ids.options()),
                                                derive_key(header.seed, 4));
  const TrialQueries trial(rows.index_select(0, numbers), numbers, index.kind.metric);
  const auto [distances, places] =
      IndexQueries{trial.queries}.against(rows, index.kind.metric).of_all(kCounts.back() + 1);
  const Cases cases(trial, distances, places);
  const at::Tensor neighbours = rows.index_select(0, cases.places.flatten().clamp_min(0));
  return measure_needs(index, trial, cases,
                       Assignment(index.kind, neighbours, index.centroids()).lists);
}

// An infinite floor was never measured.
void raise_to(RecallTable& table, const RecallTable& floor) {
  std::ranges::transform(
      table.values, floor.values, table.values.begin(),
      [](double own, double least) { return std::isfinite(least) ? std::max(own, least) : own; });
}

// Fills in how much a search reads with those.
void measure_reading(const Index& index, const TrialQueries& trial, Calibration& result) {
  const at::Tensor rows = trial.of_rows(trial.queries);
  const at::Tensor queries =
      rows.slice(0, 0, rows.size(0), rows.size(0) / kReadingRows).contiguous();
  const CentroidDistances centroids(index, queries);
  const at::Tensor settings =
      at::stack({at::tensor(at::ArrayRef<double>(result.breadth.values)),
                 at::tensor(at::ArrayRef<double>(result.relative_guess.values))})
          .to(queries.options());
  const at::Tensor read =
      at::empty({2, queries.size(0), RecallTable::kSize}, queries.options().dtype(at::kInt));
  parallel_for_teams(
      queries, read[0].numel(), 16 * index.n_lists(),
      MeasureReading{{index.store(), index.kind.metric, centroids.table(), RecallTable::kSize},
                     settings[0].const_data_ptr<float>(),
                     settings[1].const_data_ptr<float>(),
                     read[0].mutable_data_ptr<int32_t>(),
                     read[1].mutable_data_ptr<int32_t>()});
  const at::Tensor means = read.cpu().sum(1).to(at::kDouble).div(queries.size(0));
  std::copy_n(means[0].const_data_ptr<double>(), RecallTable::kSize,
              result.lists_read.values.begin());
  std::copy_n(means[1].const_data_ptr<double>(), RecallTable::kSize,
              result.slots_read.values.begin());
}

}  // namespace

Index calibrated(const Index& index, Header header, const at::Tensor& originals) {
  const RecallTable earlier = std::exchange(header.calibration, {}).breadth;
  header.changes = 0;
  if (header.size >= TrialQueries::kLeastIndexSize && index.n_lists() > 1) {
    const TrialQueries trial = trial_queries(index, header);
    header.calibration = needs_of_stored(index, header, trial);
    if (index.kind.is_rough()) raise_to(header.calibration.breadth, earlier);
    if (index.kind.is_rough() && originals.defined()) {
      const Calibration theirs = needs_of_originals(index, header, originals);
      raise_to(header.calibration.breadth, theirs.breadth);
      raise_to(header.calibration.relative_guess, theirs.relative_guess);
    }
    measure_reading(with_guests(index), trial, header.calibration);
  }
  return index.with_header(header);
}

}  // namespace torch_knn::ivf
