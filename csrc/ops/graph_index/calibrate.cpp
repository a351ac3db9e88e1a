#include "ops/graph_index/calibrate.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <cmath>

#include "ops/graph_index/recall.h"
#include "ops/index/host_header.h"

namespace torch_knn::graph {
namespace {

constexpr auto kCounts = RecallTable::kCounts;
constexpr int64_t kNarrowestBeam = 6;
// A wider beam would hardly ever beat an exact search.
constexpr int64_t kWidestBeam = 512;
constexpr int64_t kRowsPerWidestPlace = 100;
// In rows of an exact search: what one more place in the beam costs.
constexpr double kPlaceCost = 400;

// One walk of each trial query. The tensors are on the CPU.
struct Outcome {
  int64_t width;
  at::Tensor nearest;  // The distance of the first row found.
  at::Tensor hits;     // [queries, counts]
};

// Walks with rows as queries, each of which the graph then lacks.
class Trial {
 public:
  Trial(const Index& given, const at::Tensor& distinct)
      : index_(given), trial_(trial_queries(given, distinct)) {
    // A row's copies would be lost with it, so they take no part.
    index_.next_copies = at::zeros_like(given.next_copies);
    SubsetSearch exact = exact_search(index_, {trial_.queries});
    if (distinct.numel() < given.size()) {
      exact.row_mask =
          at::zeros_like(given.next_copies, at::kBool).index_fill_(0, distinct.to(at::kLong), true);
    }
    const auto [distances, rows] = exact.of_all(kCounts.back() + 1);
    exact_ = std::get<0>(trial_.among_others(distances, rows));
  }

  // Values to choose BeamSearch's usual_distance from. Nearly all rows, or most, are within them.
  std::vector<double> usual_distances() const {
    if (index_.metric == Metric::InnerProduct) return {kInfinity<double>};
    const at::Tensor sorted = std::get<0>(TrialQueries::of_rows(exact_).select(1, 0).cpu().sort());
    const auto beyond = [&](int64_t rows) { return sorted[-1 - rows].item<double>(); };
    const double margin = index_.metric == Metric::Euclidean ? 1.15 : 1.15 * 1.15;
    return {beyond(1) * margin, beyond(1), beyond(4), beyond(12), beyond(32)};
  }

  Outcome walk_with(int64_t width) const {
    const Found found = walk(index_, {trial_.queries}, std::min(width, kCounts.back()),
                             {.beam_width = width,
                              .widest_beam = width,
                              .absent_rows = trial_.own_places.const_data_ptr<int64_t>()});
    Tensors hits;
    for (const int64_t k : kCounts) {
      hits.push_back(found.distances.slice(1, 0, k).le(exact_.slice(1, k - 1, k)).sum(1));
    }
    return {width, found.distances.select(1, 0).cpu(), at::stack(hits, 1).cpu()};
  }

 private:
  static TrialQueries trial_queries(const Index& index, const at::Tensor& distinct) {
    const at::Tensor rows = TrialQueries::draw(distinct, /*key=*/0);
    return {index.rows().index_select(0, rows), rows, index.metric};
  }

  Index index_;
  TrialQueries trial_;
  at::Tensor exact_;
};

// A query that is given up gets an exact search, and so misses nothing.
bool reaches(const Outcome& outcome, double usual_distance, size_t count, double recall) {
  const int64_t k = kCounts.at(count);
  const auto mean_recall = [&](int64_t first, int64_t size) {
    const auto nearest = outcome.nearest.accessor<float, 1>();
    const auto hits = outcome.hits.accessor<int64_t, 2>();
    int64_t total = 0;
    for (int64_t query = first; query < first + size; ++query) {
      total += nearest[query] > usual_distance ? k : hits[query][static_cast<int64_t>(count)];
    }
    return static_cast<double>(total) / static_cast<double>(k * size);
  };
  bool is_reached = k <= outcome.width &&
                    mean_recall(0, TrialQueries::kRows) >= TrialQueries::needed_by_rows(recall, k);
  for (int64_t family = 0; family < TrialQueries::kFamilies; ++family) {
    const int64_t first = TrialQueries::kRows + family * TrialQueries::kFamilySize;
    is_reached = is_reached && mean_recall(first, TrialQueries::kFamilySize) >=
                                   TrialQueries::needed_by_family(recall);
  }
  return is_reached;
}

RecallTable narrowest_beams(const std::vector<Outcome>& outcomes, double usual_distance) {
  RecallTable widths;
  widths.fill([&](size_t count, double recall) {
    const auto first = std::ranges::find_if(outcomes, [&](const Outcome& outcome) {
      return reaches(outcome, usual_distance, count, recall);
    });
    return first == outcomes.end() ? kInfinity<double> : static_cast<double>(first->width);
  });
  return widths;
}

}  // namespace

Index calibrated(const Index& index, Header header) {
  const at::Tensor distinct = index.forest.orders[0];
  if (distinct.numel() < TrialQueries::kLeastIndexSize) return index.with_header(header);
  const Trial trial(index, distinct);
  const std::vector<double> choices = trial.usual_distances();
  const int64_t widest =
      std::clamp(index.size() / kRowsPerWidestPlace, kWidestBeam / 8, kWidestBeam);
  std::vector<Outcome> outcomes;
  for (int64_t width = kNarrowestBeam; width <= widest; width += width / 3) {
    outcomes.push_back(trial.walk_with(width));
    if (reaches(outcomes.back(), choices[0], kCounts.size() - 1, RecallTable::kRecalls.back()))
      break;
  }
  // Giving more queries up lets the others do with a narrower beam.
  double least_cost = kInfinity<double>;
  for (const double usual_distance : choices) {
    const RecallTable widths = narrowest_beams(outcomes, usual_distance);
    const auto given_up =
        TrialQueries::of_rows(outcomes.back().nearest).gt(usual_distance).sum().item<double>();
    const double cost = widths.at(kCounts[1], header.recall) * kPlaceCost +
                        given_up / TrialQueries::kRows * static_cast<double>(index.size());
    if (cost < least_cost || std::isinf(least_cost)) {
      least_cost = cost;
      header.usual_distance = usual_distance;
      header.beam_width = widths;
    }
  }
  return index.with_header(header);
}

Index upgraded(const Index& index) {
  Header header = index.read_header();
  if (header.format == kIndexFormat) return index;
  header.format = kIndexFormat;
  Index current = index;
  current.header = remembered_upgrade(index.header, [&]() -> Tensors {
    const EditGuard guard(index.header.device());
    return {calibrated(index, header).header};
  })[0];
  return current;
}

}  // namespace torch_knn::graph
