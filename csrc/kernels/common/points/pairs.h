#pragma once

// The pairs of a neighbour list. One walk counts each atom's, and a second lists them in brief.
// A last pass writes them out.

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

// An item is a place. Its count goes to the offset after its atom's.
struct CountPairs {
  PairChoice choice;
  int64_t* offsets;

  template <class Team>
  TORCH_KNN_PORTABLE void operator()(int64_t place, Team team) const {
    if (choice.list.has_failed()) return;
    const Surroundings surroundings(choice.list, place, choice.cutoff);
    int64_t count = 0;
    surroundings.walk(team, [&](const Sighting& seen) {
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

// A pair until it is written out. It takes the room of its second atom.
struct BriefPair {
  int32_t place;
  int32_t image;

  TORCH_KNN_PORTABLE int64_t packed() const {
    return static_cast<int64_t>(uint64_t{static_cast<uint32_t>(image)} << 32U |
                                static_cast<uint32_t>(place));
  }

  TORCH_KNN_PORTABLE static BriefPair of(int64_t packed) {
    return {static_cast<int32_t>(packed),
            static_cast<int32_t>(static_cast<uint64_t>(packed) >> 32U)};
  }
};

// An item is a place.
struct ListPairs {
  PairChoice choice;
  const int64_t* offsets;
  int64_t* briefs;
  int64_t capacity;

  template <class Team>
  TORCH_KNN_PORTABLE void operator()(int64_t place, Team team) const {
    if (choice.list.has_failed()) return;
    const Surroundings surroundings(choice.list, place, choice.cutoff);
    const int32_t index = surroundings.index();
    int64_t next = offsets[index];
    if (next == offsets[index + 1] || next >= capacity) return;
    surroundings.walk(team, [&](const Sighting& seen) {
      const bool is_kept = choice.keeps(place, index, seen);
      const Tally kept = team.tally(is_kept);
      const int64_t pair = next + kept.before;
      next += kept.total;
      if (is_kept && pair < capacity) briefs[pair] = BriefPair{seen.place, seen.image}.packed();
    });
  }
};

// An item is a place.
template <class T>
struct WritePairs {
  static constexpr int kTeamLanes = 16;

  CellList list;
  const int64_t* offsets;
  PairArrays<T> out;

  template <class Team>
  TORCH_KNN_PORTABLE void operator()(int64_t place, Team team) const {
    if (list.has_failed()) return;
    const BinnedAtom atom = list.atoms[place];
    const AtomHome home = list.homes[place];
    const Lattice& lattice = list.lattices[home.system];
    const bool overflows = offsets[list.systems.max_size] > out.capacity;
    const int64_t own_end = offsets[atom.index + 1];
    const int64_t end = own_end < out.capacity ? own_end : out.capacity;
    for (int64_t pair = offsets[atom.index] + team.rank(); pair < end; pair += Team::kSize) {
      const BriefPair brief = BriefPair::of(out.second_atoms[pair]);
      const BinnedAtom other = list.atoms[brief.place];
      const AtomHome other_home = list.homes[brief.place];
      const Shift shift = brief.image == 0 ? Shift{} : lattice.images.shift_of(brief.image);
      const Vector3 vector = vector_between(atom, other, lattice.offset_of(brief.image));
      out.first_atoms[pair] = atom.index;
      out.second_atoms[pair] = other.index;
      for (int axis = 0; axis < kSpace; ++axis) {
        if (axis >= out.width) break;
        out.shifts[pair * out.width + axis] =
            shift.cells[axis] + home.shift.cells[axis] - other_home.shift.cells[axis];
        out.vectors[pair * out.width + axis] = overflows ? kNaN<T> : static_cast<T>(vector[axis]);
      }
    }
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
