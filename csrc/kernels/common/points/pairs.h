#pragma once

// The pairs of a neighbour list. A walk counts each atom's, and notes them where there is room. For
// the other atoms, a second walk lists them in brief. A last pass writes them all out.

#include "kernels/common/points/pair_choice.h"

namespace torch_knn {

// Each place's pairs, as up to `room` stretches.
struct PairNotes {
  static constexpr int kMaxRoom = 32;

  struct alignas(16) Note {
    Stretch stretch;
    int32_t pairs_before;
  };

  int room;
  int32_t* sizes;
  Note* notes;

  TORCH_KNN_PORTABLE bool hold(int64_t place) const { return room > 0 && sizes[place] <= room; }
  TORCH_KNN_PORTABLE Note* of(int64_t place) const { return notes + place * room; }
};

// An item is a place. Its count goes to the offset after its atom's.
struct CountPairs {
  PairChoice choice;
  PairNotes notes;  // Only a lone thread takes any.
  int64_t* offsets;

  template <class Team>
  TORCH_KNN_PORTABLE void operator()(int64_t place, Team team) const {
    if (choice.list.has_failed()) return;
    const Surroundings surroundings(choice.list, place, choice.cutoff);
    int64_t count = 0;
    const auto keeps = [&](const Sighting& seen) {
      return choice.keeps(place, surroundings.index(), seen);
    };
    if constexpr (LoneTeam<Team>) {
      int32_t size = 0;
      surroundings.walk_stretches(team, choice.keeps_all(), keeps, [&](const Stretch& stretch) {
        if (size < notes.room) notes.of(place)[size] = {stretch, static_cast<int32_t>(count)};
        size += size <= notes.room ? 1 : 0;
        count += count_ones(stretch.bits);
      });
      notes.sizes[place] = size;
    } else {
      surroundings.walk(team,
                        [&](const Sighting& seen) { count += team.tally(keeps(seen)).total; });
    }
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
  PairNotes notes;
  const int64_t* offsets;
  int64_t* briefs;
  int64_t capacity;

  template <class Team>
  TORCH_KNN_PORTABLE void operator()(int64_t place, Team team) const {
    if (choice.list.has_failed() || notes.hold(place)) return;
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

// One atom's pairs, from its notes or from the second walk.
template <class Team>
class BriefPairs {
 public:
  TORCH_KNN_PORTABLE BriefPairs(Team team, const PairNotes& notes, int64_t place)
      : notes_(notes.hold(place) ? notes.of(place) : nullptr) {
    const int size = notes_ ? notes.sizes[place] : 0;
    for (int number = team.rank(); number < size; number += Team::kSize) {
      const PairNotes::Note note = notes_[number];
      uint16_t* next = sources_.data() + note.pairs_before;
      for_each_bit(note.stretch.bits, [&](int bit) { *next++ = number * kBits + bit; });
    }
    team.sync();
  }

  TORCH_KNN_PORTABLE BriefPair at(int64_t turn, const int64_t* listed) const {
    if (!notes_) return BriefPair::of(listed[turn]);
    const int source = sources_.data()[turn];
    const Stretch& stretch = notes_[source / kBits].stretch;
    return {stretch.first + source % kBits, stretch.image};
  }

 private:
  static constexpr int kBits = RoughBall::kAtomsAtOnce;

  const PairNotes::Note* notes_;
  // For each pair, its note and its bit there.
  typename Team::template Scratch<uint16_t, PairNotes::kMaxRoom * kBits> sources_;
};

// An item is a place.
template <class T>
struct WritePairs {
  CellList list;
  PairNotes notes;
  const int64_t* offsets;
  PairArrays<T> out;

  template <class Team>
  TORCH_KNN_PORTABLE void operator()(int64_t place, Team team) const {
    if (list.has_failed()) return;
    const BinnedAtom atom = list.atoms[place];
    const AtomHome home = list.homes[place];
    const bool overflows = offsets[list.systems.max_size] > out.capacity;
    const int64_t begin = offsets[atom.index];
    const int64_t own_end = offsets[atom.index + 1];
    const BriefPairs<Team> briefs(team, notes, place);
    const int64_t end = own_end < out.capacity ? own_end : out.capacity;
    const auto read = [&](int64_t pair) {
      return pair < end ? briefs.at(pair - begin, out.second_atoms + begin) : BriefPair{};
    };
    // The next is read ahead of the stores, which a load could not pass.
    BriefPair next = read(begin + team.rank());
    for (int64_t first = begin; first < end; first += Team::kSize) {
      const int64_t pair = first + team.rank();
      const BriefPair brief = next;
      next = read(pair + Team::kSize);
      const BinnedAtom other = list.atoms[brief.place];
      const AtomHome other_home = list.homes[brief.place];
      Shift shift = {};
      Vector3 offset = {};
      if (brief.image != 0) {
        shift = list.lattices[home.system].images.shift_of(brief.image);
        offset = list.lattices[home.system].offset_of(shift);
      }
      const Vector3 exact = vector_between(atom, other, offset);
      T vector[kSpace] = {};
      for (int axis = 0; axis < kSpace; ++axis) {
        shift.cells[axis] += home.shift.cells[axis] - other_home.shift.cells[axis];
        vector[axis] = overflows ? kNaN<T> : static_cast<T>(exact[axis]);
      }
      if (pair < end) {
        out.first_atoms[pair] = atom.index;
        out.second_atoms[pair] = other.index;
      }
      const int count = end - first < Team::kSize ? static_cast<int>(end - first) : Team::kSize;
      write_rows(team, shift.cells, count, out.shifts + first * out.width);
      write_rows(team, vector, count, out.vectors + first * out.width);
    }
  }

 private:
  // The first `count` members each have a row. They trade values, so that a store leaves no holes.
  template <class Team, class Value>
  TORCH_KNN_PORTABLE void write_rows(Team team, const Value (&own)[kSpace], int count,
                                     Value* target) const {
    typename Team::template Scratch<Value, kSpace * Team::kSize> scratch;
    Value* values = Team::kSize == 1 ? target : scratch.data();
    for (int axis = 0; axis < kSpace; ++axis) {
      if (axis < out.width) values[team.rank() * out.width + axis] = own[axis];
    }
    if constexpr (Team::kSize > 1) {
      team.sync();
      for (int turn = 0; turn < kSpace; ++turn) {
        const int i = turn * Team::kSize + team.rank();
        if (i < count * out.width) target[i] = values[i];
      }
      team.sync();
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
