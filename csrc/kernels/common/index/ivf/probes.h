#pragma once

// Chooses each query's probes, in two rounds. The first goes by a guess of the k-th neighbour's
// distance, and the second by what the first has found.

#include "kernels/common/atomics.h"
#include "kernels/common/index/ivf/reach.h"
#include "kernels/common/random.h"

namespace torch_knn::ivf {

struct FirstRound {
  Reach reach;        // Of no lists, if the query was left out.
  float enough;       // A k-th distance up to this needs no second round.
  bool is_far_flung;  // Whether the neighbours may lie far beyond the nearest lists.
};

struct ProbeChoice {
  ListSearch search;
  int64_t room;        // For a query's probes, in each round.
  int64_t first_room;  // What a query needs beyond this waits for the second round.
  CentroidTable centroids;
  float breadth;
  float relative_guess;
  int64_t k;  // Less than the output's, where that is a shortlist.
  bool has_large_k;
  int64_t* probes;
  int32_t* counts;
  FirstRound* first_rounds;
  int32_t* total = nullptr;  // Of the round's probes, if the queries share their room.
  bool is_retry = false;

  // Chooses again for the queries that took more than their share, if there is not room for all.
  ProbeChoice within_shares() const {
    ProbeChoice retry = *this;
    retry.room = retry.first_room = search.share;
    retry.is_retry = true;
    return retry;
  }

  TORCH_KNN_PORTABLE bool is_settled(int64_t query) const {
    return is_retry && (*total <= search.most_pairs() || counts[query] <= room);
  }

  TORCH_KNN_PORTABLE void set_count(int64_t query, int32_t count) const {
    counts[query] = count;
    if (total && !is_retry && count > 0) add_atomically(total, count);
  }

  // Returns how many there are. If they do not fit, it writes none.
  template <class Team, class Predicate>
  TORCH_KNN_PORTABLE int write(int64_t query, const Predicate& is_probed) const {
    const auto n_lists = static_cast<int32_t>(search.store.n_lists);
    int own = 0;
    TORCH_KNN_UNROLL
    for (int32_t list = Team::rank(); list < n_lists; list += Team::kSize) {
      own += is_probed(list) ? 1 : 0;
    }
    const int count = Team::sum(own);
    int64_t* place = probes + query * search.n_probe + Team::sum_before(own);
    if (own == 0 || count > room) return count;
    TORCH_KNN_UNROLL
    for (int32_t list = Team::rank(); list < n_lists; list += Team::kSize) {
      if (is_probed(list)) *place++ = list;
    }
    return count;
  }
};

// An item is a query.
struct ChooseFirstProbes : ProbeChoice {
  template <class Team>
  TORCH_KNN_PORTABLE void operator()(int64_t query, Team /*team*/) const {
    if (is_settled(query)) return;
    FirstRound round = {{0, 0, 0}, kInfinity<float>, false};
    if (Team::all(search.query.is_finite(query, Team::rank(), Team::kSize))) {
      round = plan<Team>(query);
    }
    if (Team::rank() != 0) return;
    first_rounds[query] = round;
    set_count(query, round.reach.count);
  }

  int64_t reread_bytes() const { return search.store.n_lists * int64_t{sizeof(float)}; }

 private:
  static constexpr int kSample = 64;

  // How many of a sample of the slots hold a row that the query may find.
  template <class Team>
  TORCH_KNN_PORTABLE int eligible_among(int64_t query, Span slots) const {
    int own = 0;
    for (int i = Team::rank(); i < kSample && slots.size > 0; i += Team::kSize) {
      const auto offset =
          static_cast<int64_t>((mix_bits(i) >> 32U) * static_cast<uint64_t>(slots.size) >> 32U);
      own += search.allows(query, search.store.ids[slots.begin + offset]) ? 1 : 0;
    }
    return Team::sum(own);
  }

  template <class Team>
  TORCH_KNN_PORTABLE FirstRound plan(int64_t query) const {
    const Store& store = search.store;
    const auto lists = centroids.of<Team>(query, store, search.metric);
    const FirstRound left_out = {{0, 0, 0}, -kInfinity<float>, true};
    const int nearby = eligible_among<Team>(query, store.span(lists.nearest()));
    // Where few rows are eligible, measuring them all is quickest.
    if (nearby < kSample / 8 && search.has_labels() &&
        eligible_among<Team>(query, {0, store.capacity}) < kSample / 10) {
      return left_out;
    }
    const float guess = lists.absolute(relative_guess);
    Reach reach = lists.reach(guess, breadth, store.n_lists);
    // Both rounds together would not suffice.
    if (reach.count > 2 * room) return left_out;
    const bool is_cut = reach.count > first_room;
    if (is_cut) reach = lists.reach(guess, breadth, first_room);
    if (reach.count > room) return left_out;
    write<Team>(query, [&](int32_t list) { return lists.takes(reach, list); });
    const bool is_far_flung = has_large_k || nearby < kSample / 2;
    if (reach.count == store.n_lists) return {reach, kInfinity<float>, false};
    return {reach, is_cut || is_far_flung ? -kInfinity<float> : guess, is_far_flung};
  }
};

// Gives a query up if it needs more lists than there is room for. An item is a query.
struct ChooseMoreProbes : ProbeChoice {
  template <class Team>
  TORCH_KNN_PORTABLE void operator()(int64_t query, Team /*team*/) const {
    if (is_settled(query)) return;
    const FirstRound first = first_rounds[query];
    const int64_t last = (query + 1) * search.output.k - 1;
    const int64_t place = search.output.ids[last] < 0 ? last : query * search.output.k + k - 1;
    const float kth = length_of(search.metric, search.output.distances[place]);
    const bool is_done = first.enough == kInfinity<float> || kth <= first.enough;
    const int count = is_done ? 0 : write_more<Team>(query, first, kth);
    if (Team::rank() != 0) return;
    set_count(query, count > room ? 0 : count);
    if (count > room) search.output.ids[last] = -1;
  }

 private:
  template <class Team>
  TORCH_KNN_PORTABLE int write_more(int64_t query, const FirstRound& first, float kth) const {
    const int64_t n_lists = search.store.n_lists;
    if (first.reach.count == 0 && room < n_lists) return kLargest<int32_t>;
    const auto lists = centroids.of<Team>(query, search.store, search.metric);
    Reach reach = lists.reach(kth, breadth, n_lists);
    if (first.is_far_flung) reach = lists.widened(reach, kth, breadth);
    return write<Team>(query, [&](int32_t list) {
      return lists.takes(reach, list) &&
             (first.reach.count == 0 || !lists.takes(first.reach, list));
    });
  }
};

}  // namespace torch_knn::ivf
