#include <algorithm>
#include <cmath>

#include "ops/index/graph/index.h"
#include "ops/index/graph/walk.h"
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
constexpr double kLongestWalkShare = 0.4;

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

  // How far each of the rows is from its nearest, ascending, on the CPU.
  at::Tensor nearest_distances() const {
    return std::get<0>(trial_.of_rows(exact_).select(1, 0).cpu().sort());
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

// The two distances that sort queries into near ones, usual ones and those that are given up.
struct Tiers {
  double near_distance = -kInfinity<double>;
  double usual_distance = kInfinity<double>;
  double near_share = 0;
  double given_up_share = 0;
};

std::vector<Tiers> tiers_to_try(const Trial& trial, Metric metric) {
  // A product says nothing about how usual its query is.
  if (metric == Metric::InnerProduct) return {Tiers()};
  const at::Tensor sorted = trial.nearest_distances();
  const auto quantile = [&](double share) {
    return sorted[static_cast<int64_t>(share * TrialQueries::kRows)].item<double>();
  };
  const double margin = metric == Metric::Euclidean ? 1.15 : 1.15 * 1.15;
  std::vector<Tiers> all;
  for (const double given_up : {0.0, 0.005, 0.015, 0.04, 0.1}) {
    const double usual = given_up == 0 ? quantile(0.995) * margin : quantile(1 - given_up);
    for (const double near : {0.3, 0.5, 0.7, 0.85, 0.95}) {
      all.push_back({quantile(near), usual, near, given_up});
    }
  }
  return all;
}

// A query that is given up gets an exact search, and so misses nothing.
bool reaches(const Outcome& near, const Outcome& usual, const Tiers& tiers, size_t count,
             double recall) {
  const int64_t k = kCounts.at(count);
  const auto nearest = near.nearest.accessor<float, 1>();
  const auto near_hits = near.hits.accessor<int64_t, 2>();
  const auto usual_hits = usual.hits.accessor<int64_t, 2>();
  const auto mean_recall = [&](int64_t first, int64_t size) {
    int64_t total = 0;
    for (int64_t query = first; query < first + size; ++query) {
      const auto& hits = nearest[query] <= tiers.near_distance ? near_hits : usual_hits;
      total += nearest[query] > tiers.usual_distance ? k : hits[query][static_cast<int64_t>(count)];
    }
    return static_cast<double>(total) / static_cast<double>(k * size);
  };
  bool is_reached = k <= near.width;
  for (int64_t family = 0; family < TrialQueries::kFamilies; ++family) {
    const int64_t first = TrialQueries::kRows + family * TrialQueries::kFamilySize;
    is_reached = is_reached && mean_recall(first, TrialQueries::kFamilySize) >=
                                   TrialQueries::needed_by_family(recall);
  }
  return is_reached &&
         mean_recall(0, TrialQueries::kRows) >= TrialQueries::needed_by_rows(recall, k);
}

struct Widths {
  double near = kInfinity<double>;
  double usual = kInfinity<double>;

  // A GPU's batch ends only with its longest walk.
  double cost(const Tiers& tiers) const {
    return std::isinf(usual)
               ? usual
               : tiers.near_share * near + (1 - tiers.near_share + kLongestWalkShare) * usual;
  }
};

Widths cheapest_widths(const std::vector<Outcome>& outcomes, const Tiers& tiers, size_t count,
                       double recall) {
  Widths best;
  for (auto near = outcomes.begin(); near != outcomes.end(); ++near) {
    for (auto usual = near; usual != outcomes.end(); ++usual) {
      const Widths own = {static_cast<double>(near->width), static_cast<double>(usual->width)};
      if (own.cost(tiers) < best.cost(tiers) && reaches(*near, *usual, tiers, count, recall)) {
        best = own;
      }
    }
  }
  return best;
}

}  // namespace

Index calibrated(const Index& index, Header header) {
  const at::Tensor distinct = index.forest.orders[0];
  if (distinct.numel() < TrialQueries::kLeastIndexSize) return index.with_header(header);
  const Trial trial(index, distinct);
  const std::vector<Tiers> choices = tiers_to_try(trial, index.metric);
  const int64_t widest =
      std::clamp(index.size() / kRowsPerWidestPlace, kWidestBeam / 8, kWidestBeam);
  std::vector<Outcome> outcomes;
  for (int64_t width = kNarrowestBeam; width <= widest; width += width / 3) {
    const Outcome& last = outcomes.emplace_back(trial.walk_with(width));
    if (reaches(last, last, choices[0], kCounts.size() - 1, RecallTable::kRecalls.back())) break;
  }
  // Giving more queries up lets the others do with a narrower beam.
  const Tiers tiers = std::ranges::min(choices, {}, [&](const Tiers& choice) {
    return cheapest_widths(outcomes, choice, 1, header.recall).cost(choice) * kPlaceCost +
           choice.given_up_share * static_cast<double>(index.size());
  });
  header.usual_distance = tiers.usual_distance;
  header.near_distance = tiers.near_distance;
  header.near_share = tiers.near_share;
  header.beam_width.fill([&](size_t count, double recall) {
    return cheapest_widths(outcomes, tiers, count, recall).usual;
  });
  header.near_width.fill([&](size_t count, double recall) {
    return cheapest_widths(outcomes, tiers, count, recall).near;
  });
  return index.with_header(header);
}

Index upgraded(const Index& index) {
  Header header = index.read_header();
  if (header.format > 1) return index;
  header.format = kIndexFormat;
  Index current = index;
  current.header = remembered_upgrade(index.header, [&]() -> Tensors {
    const EditGuard guard(index.header.device());
    return {calibrated(index, header).header};
  })[0];
  return current;
}

}  // namespace torch_knn::graph
