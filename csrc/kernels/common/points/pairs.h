#pragma once

// The pairs of a neighbour list. One walk counts each atom's, and a second writes them.

#include <algorithm>

#include "kernels/common/points/surroundings.h"

namespace torch_knn {

struct PairChoice {
  CellList list;
  double cutoff;
  PairKey* limits;  // Each place's k-th neighbour; null without k.
  bool half;

  TORCH_KNN_PORTABLE bool keeps(int64_t place, int32_t index, const Sighting& seen) const {
    if (!limits && !half) return seen.is_neighbor;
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
    if (!choice.list.has_place(place)) return;
    constexpr PairKey kLast = {kInfinity<double>, 0};
    const Surroundings surroundings(choice.list, place, choice.cutoff);
    typename Team::template Scratch<PairKey, kPerWalk + kSlack + Team::kSize> scratch;
    PairKey* keys = scratch.data();
    PairKey limit = {-1, 0};
    for (int64_t left = k; left > 0 && limit < kLast; left -= kPerWalk) {
      const int wanted = left < kPerWalk ? static_cast<int>(left) : kPerWalk;
      PairKey bound = kLast;
      int size = 0;
      surroundings.walk(team, [&](const Sighting& seen, const auto& /*shift_along*/) {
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

// An item is a place. Its count goes to the offset after its atom's.
struct CountPairs {
  PairChoice choice;
  int64_t* offsets;

  template <class Team>
  TORCH_KNN_PORTABLE void operator()(int64_t place, Team team) const {
    if (!choice.list.has_place(place)) return;
    const Surroundings surroundings(choice.list, place, choice.cutoff);
    int64_t count = 0;
    surroundings.walk(team, [&](const Sighting& seen, const auto& /*shift_along*/) {
      count += team.tally(choice.keeps(place, surroundings.index(), seen)).total;
    });
    if (team.rank() == 0) offsets[surroundings.index() + 1] = count;
  }
};

template <class T>
struct PairArrays {
  int64_t* first_atoms;
  int64_t* second_atoms;
  int32_t* shifts;
  T* vectors;
  int64_t capacity;
  int width;
};

// An item is a place.
template <class T>
struct WritePairs {
  PairChoice choice;
  const int64_t* offsets;
  PairArrays<T> out;

  template <class Team>
  TORCH_KNN_PORTABLE void operator()(int64_t place, Team team) const {
    const CellList& list = choice.list;
    if (!list.has_place(place)) return;
    const Surroundings surroundings(list, place, choice.cutoff);
    const int32_t index = surroundings.index();
    int64_t next = offsets[index];
    if (next == offsets[index + 1] || next >= out.capacity) return;
    const bool overflows = offsets[list.systems.max_size] > out.capacity;
    const AtomHome home = list.homes[place];
    surroundings.walk(team, [&](const Sighting& seen, const auto& shift_along) {
      const bool is_kept = choice.keeps(place, index, seen);
      const Tally kept = team.tally(is_kept);
      if (kept.total == 0) return;
      const int32_t shift[kSpace] = {shift_along(0), shift_along(1), shift_along(2)};
      const int64_t pair = next + kept.before;
      next += kept.total;
      if (!is_kept || pair >= out.capacity) return;
      out.first_atoms[pair] = index;
      out.second_atoms[pair] = seen.index;
      const AtomHome other = list.homes[seen.place];
      for (int axis = 0; axis < kSpace; ++axis) {
        if (axis >= out.width) break;
        out.shifts[pair * out.width + axis] = shift[axis] + home.cells[axis] - other.cells[axis];
        out.vectors[pair * out.width + axis] =
            overflows ? kNaN<T> : static_cast<T>(seen.vector[axis]);
      }
    });
  }
};

// The first item writes the count. With a capacity, one follows for each pair.
template <class T>
struct PadPairs {
  PairArrays<T> out;
  const int64_t* total;
  const int64_t* fault;
  int64_t atoms;
  int64_t* count;

  TORCH_KNN_PORTABLE void operator()(int64_t item) const {
    const int64_t pair = item - 1;
    const bool has_failed = *fault != 0;
    if (item == 0) *count = has_failed ? -1 : *total;
    if (pair < *total) return;
    // A model that masks out padding must still meet the NaN.
    out.first_atoms[pair] = out.second_atoms[pair] = has_failed && atoms > 0 ? 0 : -1;
    for (int axis = 0; axis < out.width; ++axis) {
      out.shifts[pair * out.width + axis] = 0;
      out.vectors[pair * out.width + axis] = has_failed ? kNaN<T> : T(0);
    }
  }
};

}  // namespace torch_knn
