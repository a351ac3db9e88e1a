#include "ops/graph_index/recall.h"

#include <cmath>

#include "kernels/common/graph/beam.h"
#include "ops/index/shortlist.h"
#include "support/search_path.h"

namespace torch_knn::graph {
namespace {

// Of an exact search's time: what a walk may take, and what it may lose by giving up. A foreign
// query is given up early, but one with too few eligible rows only at the end.
constexpr double kWorthwhileShare = 0.7;
constexpr double kLosableShare = 0.3;

// In the units of exact_search_time.
double walk_time(const Index& index, const IndexQueries& queries, double width) {
  const auto n = static_cast<double>(queries.size());
  const auto d = static_cast<double>(queries.rows.size(1));
  const double rows = (width + 8) * static_cast<double>(index.edges.size(1)) * kRowsPerPlace / 32;
  if (queries.rows.is_cpu()) return 30 + n * rows * (d + 128) * 4e-4;
  // One warp takes a query, however few there are.
  return 30 + std::max(n, 1000.0) * rows * (d + 32) * 1.5e-6;
}

// Finds `length` rows, of which the first k have the recall. Nothing if that would not pay.
std::optional<Found> walk_for_recall(const Index& index, const IndexQueries& queries, int64_t k,
                                     int64_t length, double recall) {
  const Header header = index.read_header();
  const double needed = header.beam_width.at(k, recall);
  const auto distinct = static_cast<double>(index.forest.orders.size(1));
  // Labels push the neighbours down the beam.
  const double width =
      std::ceil(std::max(needed, static_cast<double>(length)) * (queries.has_labels() ? 1.5 : 1));
  const double exact_time = exact_search_time(queries, index.size(), k);
  const auto pays = [&](double beam) {
    const double lost = queries.has_labels() ? beam : kSettledPlaces;
    return beam < distinct &&
           is_worth_trying(walk_time(index, queries, beam), exact_time, kWorthwhileShare) &&
           is_worth_trying(walk_time(index, queries, lost), exact_time, kLosableShare);
  };
  if (!(needed >= 1) || !pays(width)) return std::nullopt;
  double widest = width;
  while (pays(widest * kBeamGrowth) && widest < width * kBeamGrowth * kBeamGrowth) {
    widest *= kBeamGrowth;
  }
  return walk(
      index, queries, length,
      {.beam_width = static_cast<int64_t>(width),
       .widest_beam = static_cast<int64_t>(widest),
       .trusted_share = static_cast<float>(std::min(static_cast<double>(length) / needed, 0.9)),
       .gives_up = true,
       .usual_distance = static_cast<float>(header.usual_distance)});
}

}  // namespace

SubsetSearch exact_search(const Index& index, const IndexQueries& queries) {
  SubsetSearch exact = queries.against(index.rows(), index.metric);
  if (index.metric == Metric::Cosine) exact.row_norms = index.inverse_norm_bits.view(at::kFloat);
  return exact;
}

Found search_for_recall(const Index& index, const IndexQueries& queries, int64_t k, double recall) {
  const SubsetSearch exact = exact_search(index, queries);
  const std::optional<Found> walked = walk_for_recall(index, queries, k, k, recall);
  if (!walked) {
    const auto [distances, indices] = exact.of_all(k);
    Found found = {distances, indices, indices};
    found.mark_failed(queries);
    return found;
  }
  const GatheredRows unfinished = walked->unfinished(queries);
  exact.of_some(unfinished, {walked->distances, walked->ids});
  if (is_recording_searches()) record_search(SearchPath::Index, unfinished.read().numel());
  return *walked;
}

at::Tensor choose_in_corpus(const Index& index, const IndexQueries& queries,
                            const at::Tensor& corpus, std::string_view metric, int64_t k,
                            double recall) {
  const int64_t length = default_shortlist(std::min(k, index.size()), /*is_rough=*/false);
  return CorpusSearch{queries, corpus.slice(0, 0, index.size()), metric, nullptr}.choose(
      walk_for_recall(index, queries, k, length, recall), k, recall);
}

}  // namespace torch_knn::graph
