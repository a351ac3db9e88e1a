#pragma once

// Which of the pairs within the cutoff a neighbour list keeps.

#include <algorithm>

#include "kernels/common/points/surroundings.h"

namespace torch_knn {

struct PairChoice {
  CellList list;
  double cutoff;
  PairKey* limits;  // Each place's k-th neighbour; null without k.
  bool half;

  TORCH_KNN_PORTABLE bool keeps_all() const { return !limits && !half; }

  TORCH_KNN_PORTABLE bool keeps(int64_t place, int32_t index, const Sighting& seen) const {
    if (keeps_all()) return seen.is_neighbor;
    if (!seen.is_neighbor || (limits && limits[place] < seen.key())) return false;
    if (!half || index < seen.index || (index == seen.index && seen.image > 0)) return true;
    // The other atom lists the pair, if it has it.
    return limits && limits[seen.place] < PairKey::of(seen.square, index, -seen.image);
  }
};

// An item is a place.
struct FindLimits {
  PairChoice choice;
  int64_t k;

  template <class Team>
  TORCH_KNN_PORTABLE void operator()(int64_t place, Team team) const {
    if (choice.list.has_failed()) return;
    constexpr PairKey kFirst = {0, -PairKey::kTiesPerIndex};
    constexpr PairKey kLast = {kInfinity<double>, 0};
    const Surroundings surroundings(choice.list, place, choice.cutoff);
    typename Team::template Scratch<PairKey, kPerWalk + kSlack + Team::kSize> scratch;
    PairKey* keys = scratch.data();
    PairKey limit = kFirst;
    for (int64_t left = k - bisect(team, surroundings, limit); left > 0 && limit < kLast;
         left -= kPerWalk) {
      const int wanted = left < kPerWalk ? static_cast<int>(left) : kPerWalk;
      PairKey bound = kLast;
      int size = 0;
      surroundings.walk(team, [&](const Sighting& seen) {
        const bool is_taken = seen.is_neighbor && limit < seen.key() && seen.key() < bound;
        const Tally taken = team.tally(is_taken);
        if (is_taken) keys[size + taken.before] = seen.key();
        size += taken.total;
        if (size < wanted + kSlack) return;
        bound = keep_first(team, keys, size, wanted);
        size = wanted;
      });
      limit = size < wanted ? kLast : keep_first(team, keys, size, wanted);
    }
    if (team.rank() == 0) choice.limits[place] = limit;
    team.sync();
  }

 private:
  // A larger k takes several walks.
  static constexpr int kPerWalk = 128;
  static constexpr int kSlack = 64;

  // For a very large k, raises the limit until a few walks find the rest. Returns how many
  // neighbours it has passed.
  template <class Team>
  TORCH_KNN_PORTABLE int64_t bisect(Team team, const Surroundings& surroundings,
                                    PairKey& limit) const {
    int64_t passed = 0;
    PairKey high = {kInfinity<double>, 0};
    for (PairKey trial = high; k - passed > int64_t{8} * kPerWalk; trial = limit.halfway_to(high)) {
      int64_t count = 0;
      surroundings.walk(team, [&](const Sighting& seen) {
        count += team.tally(seen.is_neighbor && !(trial < seen.key())).total;
      });
      if (count > k) {
        high = trial;
      } else {
        limit = trial;
        passed = count;
        if (!(limit < high)) break;
      }
    }
    return passed;
  }

  // Moves the first `wanted` in order to the front, and returns the last of them.
  template <class Team>
  TORCH_KNN_PORTABLE static PairKey keep_first(Team team, PairKey* keys, int size, int wanted) {
    if constexpr (Team::kSize == 1) {
      std::nth_element(keys, keys + wanted - 1, keys + size);
      return keys[wanted - 1];
    } else {
      team.sync();
      int found = 0;
      for (int own = team.rank(); own < size; own += Team::kSize) {
        const PairKey key = keys[own];
        int earlier = 0;
        for (int other = 0; other < size; ++other) earlier += keys[other] < key ? 1 : 0;
        if (earlier == wanted - 1) found = own;
      }
      const PairKey last = keys[team.sum(found)];
      for (int first = 0, kept = 0; first < size; first += Team::kSize) {
        const int own = first + team.rank();
        const PairKey key = keys[own < size ? own : first];
        const bool is_kept = own < size && !(last < key);
        const Tally tally = team.tally(is_kept);
        team.sync();
        if (is_kept) keys[kept + tally.before] = key;
        kept += tally.total;
      }
      team.sync();
      return last;
    }
  }
};

}  // namespace torch_knn
