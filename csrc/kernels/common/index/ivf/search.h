#pragma once

// A search of given lists, for the kernels of either back end.

#include "kernels/common/index/ivf/store.h"
#include "kernels/common/index/results.h"

namespace torch_knn {

namespace ivf {
struct ById {};
}  // namespace ivf

// A stored row. Ties go to the lower id, wherever the rows lie.
template <>
struct alignas(16) Candidate<ivf::ById> {
  static constexpr uint32_t kNoSlot = UINT32_MAX;

  float rank;
  uint32_t slot;
  int64_t id;

  TORCH_KNN_PORTABLE static Candidate padding() {
    return {kInfinity<float>, kNoSlot, kLargest<int64_t>};
  }

  TORCH_KNN_PORTABLE bool is_padding() const { return slot == kNoSlot; }

  TORCH_KNN_PORTABLE bool operator<(const Candidate& other) const {
    return rank < other.rank || (rank == other.rank && id < other.id);
  }
};

namespace ivf {

using Match = Candidate<ById>;

// Where matches go. Their places are their slots.
struct Matches : IndexResults {
  TORCH_KNN_PORTABLE Match read(int64_t row, int64_t column) const {
    const int64_t place = row * k + column;
    if (column >= k || ids[place] < 0) return Match::padding();
    return {distances[place], static_cast<uint32_t>(places[place]), ids[place]};
  }

  TORCH_KNN_PORTABLE void write(int64_t row, int64_t column, Match match) const {
    distances[row * k + column] = match.rank;
    ids[row * k + column] = match.is_padding() ? -1 : match.id;
    places[row * k + column] = match.is_padding() ? -1 : int64_t{match.slot};
  }
};

struct ListSearch {
  Store store;
  RowsView<float> query;
  Metric metric;
  const int64_t* probes;  // [query][n_probe] distinct lists, or padding.
  int64_t n_probe;
  Labels query_labels;  // It has no mask.
  Labels id_labels;
  int64_t id_limit;  // Ids from here on take no part.
  bool same_group;
  int64_t first_own_id;  // In a graph, the id of the first query; otherwise negative.
  Matches output;
  const int32_t* probe_counts = nullptr;  // How many of its places each query uses; null for all.
  int64_t usual_probes = 0;               // What the host expects of those counts.
  int64_t share = 0;                      // If not 0, the mean of those counts is at most this.
  // Whether the output holds matches from other lists. Queries without probes are then left alone.
  bool continues = false;
  // Where rows spill: [query][list], the round in which the query reads the list, or 0.
  uint8_t* visits = nullptr;

  // The same search for some of the queries, with their probes.
  ListSearch of_queries(Span rows, const int64_t* their_probes) const {
    const auto from = [](auto* values, int64_t first) { return values ? values + first : nullptr; };
    const int64_t first = rows.begin * output.k;
    ListSearch part = *this;
    part.query = {query.values + rows.begin * query.width, rows.size, query.width,
                  from(query.inverse_norms, rows.begin)};
    part.probes = their_probes;
    part.query_labels.groups = from(query_labels.groups, rows.begin);
    if (first_own_id >= 0) part.first_own_id += rows.begin;
    part.output = {{output.distances + first, output.ids + first, output.places + first, output.k}};
    return part;
  }

  TORCH_KNN_PORTABLE int64_t pairs() const { return query.rows * n_probe; }

  // How many probes the queries can have on average.
  TORCH_KNN_PORTABLE int64_t mean_room() const { return share > 0 ? share : n_probe; }

  TORCH_KNN_PORTABLE int64_t most_pairs() const { return query.rows * mean_room(); }

  // A query has all its probes or none.
  TORCH_KNN_PORTABLE int64_t probes_of(int64_t row) const {
    if (probe_counts) return probe_counts[row];
    return probes[(row + 1) * n_probe - 1] >= 0 ? n_probe : 0;
  }

  // A team visits the numbers of a query's pairs.
  template <class Team, class Visit>
  TORCH_KNN_PORTABLE void for_each_pair(int64_t row, const Visit& visit) const {
    const int64_t count = probes_of(row);
    for (int64_t i = Team::rank(); i < count; i += Team::kSize) visit(row * n_probe + i);
  }

  TORCH_KNN_PORTABLE bool has_labels() const { return id_labels.mask || query_labels.groups; }

  TORCH_KNN_PORTABLE bool takes_part(int64_t id) const {
    return id >= 0 && id < id_limit && id_labels.takes_part(id);
  }

  TORCH_KNN_PORTABLE bool allows(int64_t row, int64_t id) const {
    return takes_part(id) &&
           (query_labels.query_group(row) == id_labels.corpus_group(id)) == same_group &&
           (first_own_id < 0 || id != first_own_id + row);
  }

  TORCH_KNN_PORTABLE uint8_t round() const { return continues ? 2 : 1; }

  // Whether the query meets the slot in its other list too, and takes it there.
  TORCH_KNN_PORTABLE bool is_repeat(int64_t row, int64_t slot, int64_t list) const {
    if (!visits) return false;
    const bool is_guest = store.first_lists[slot] != list;
    const int64_t other = is_guest ? store.first_lists[slot] : store.second_lists[slot];
    if (other < 0 || other >= store.n_lists) return false;
    const uint8_t its_round = visits[row * store.n_lists + other];
    return its_round != 0 && (is_guest || its_round < round());
  }
};

// An item is a query.
struct NoteVisits {
  ListSearch search;

  template <class Team>
  TORCH_KNN_PORTABLE void operator()(int64_t query, Team /*team*/) const {
    search.for_each_pair<Team>(query, [&](int64_t pair) {
      search.visits[query * search.store.n_lists + search.probes[pair]] = search.round();
    });
  }
};

// The distance to a decoded row, whose values are not at hand to cure an overflow with.
TORCH_KNN_PORTABLE inline float decoded_distance(Metric metric, float sum, Row<float> query,
                                                 float inverse_norm, float excess) {
  if (excess > 0 && metric != Metric::InnerProduct && std::isfinite(sum)) {
    sum = sum > excess ? sum - excess : 0;
  }
  if (metric != Metric::Cosine && !std::isfinite(sum)) {
    return metric == Metric::InnerProduct ? -sum : sum;
  }
  return distance_from_sum(metric, sum, query, {query.values, inverse_norm}, 0);
}

}  // namespace ivf
}  // namespace torch_knn
