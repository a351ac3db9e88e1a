#pragma once

// Atoms, wrapped into their cells and sorted by bin. A system's bins share a hash table of a few
// slots for each atom, so empty space costs nothing. The bins of a row, which runs along the first
// axis, take consecutive slots.

#include "kernels/common/points/lattice.h"
#include "kernels/common/random.h"

namespace torch_knn {

struct alignas(16) BinnedAtom {
  Vector3 position;  // Wrapped.
  int32_t index;
  uint32_t row_tag;  // Tells its row from others that share the slot.
};

// The same in half the bytes, for a first look.
struct alignas(16) RoughAtom {
  float position[kSpace];
  uint32_t row_tag;

  TORCH_KNN_PORTABLE static RoughAtom of(const Vector3& exact, uint32_t row_tag) {
    return {
        {static_cast<float>(exact[0]), static_cast<float>(exact[1]), static_cast<float>(exact[2])},
        row_tag};
  }
};

struct alignas(16) AtomHome {
  Shift shift;  // From the wrapped position to the given one.
  int32_t system;
};

// One system's part of the table.
class BinTable {
 public:
  static constexpr int64_t kSlotsPerAtom = 4;
  // More than a run of bins takes, so that none meets itself.
  static constexpr int64_t kLeastSlots = 16;

  static int64_t slots_for(const Partition& systems) {
    return kSlotsPerAtom * systems.max_size + kLeastSlots * systems.count;
  }

  TORCH_KNN_PORTABLE BinTable(const Lattice& lattice, int64_t system, Span atoms)
      : first_(kSlotsPerAtom * atoms.begin + kLeastSlots * system),
        mask_(power_of_two_within(kSlotsPerAtom * atoms.size + kLeastSlots) - 1),
        row_size_(lattice.bins[0]),
        layer_rows_(lattice.bins[1]) {
    const uint64_t bins = uint64_t{row_size_} * layer_rows_ * lattice.bins[2];
    is_dense_ = bins > 0 && bins <= mask_ + 1;
  }

  TORCH_KNN_PORTABLE uint64_t row_start(int64_t y, int64_t z) const {
    return is_dense_ ? (z * layer_rows_ + y) * row_size_
                     : mix_bits((static_cast<uint64_t>(z) << 32U) + y);
  }

  TORCH_KNN_PORTABLE int64_t slot(uint64_t row_start, int64_t x) const {
    return first_ + static_cast<int64_t>((row_start + x) & mask_);
  }

  // Rows near enough to hold neighbours of one atom have different tags.
  TORCH_KNN_PORTABLE static uint32_t row_tag(int64_t y, int64_t z) {
    return static_cast<uint32_t>(z) << 16U | static_cast<uint16_t>(y);
  }

 private:
  TORCH_KNN_PORTABLE static uint64_t power_of_two_within(uint64_t value) {
#ifdef __CUDA_ARCH__
    return uint64_t{1} << (63 - __clzll(static_cast<long long>(value)));
#else
    return std::bit_floor(value);
#endif
  }

  int64_t first_;
  uint64_t mask_;
  uint32_t row_size_;
  uint32_t layer_rows_;
  bool is_dense_;  // Whether every bin has a slot of its own.
};

struct CellList {
  Partition systems;
  const Lattice* lattices;
  int64_t* starts;  // The first place of each slot, and then the number of places.
  int64_t slots;
  // By place: in the order of the slots, and within one by index.
  BinnedAtom* atoms;
  RoughAtom* rough_atoms;
  AtomHome* homes;
  int64_t* fault;

  TORCH_KNN_PORTABLE bool has_failed() const { return *fault != 0; }
};

// An atom on its way into the list.
struct Arrival {
  BinnedAtom atom;
  AtomHome home;
  int64_t slot;  // Negative if it is at fault.
  int64_t turn;  // Among those of its slot, as the threads came.
};

// An item is an atom. It is counted in the start after its slot's, which must have been 0.
template <class T>
struct BinAtoms {
  CellList list;
  const T* positions;
  int width;
  Arrival* arrivals;

  TORCH_KNN_PORTABLE void operator()(int64_t index) const {
    arrivals[index].slot = -1;
    if (PairFault::of(load_atomically(list.fault)).kind > PairFault::NonFinitePosition) return;
    const int64_t system = list.systems.part_of(index);
    if (system < 0 || system == list.systems.count) {
      return PairFault::raise(list.fault, PairFault::AtomInNoSystem, index);
    }
    const Lattice& lattice = list.lattices[system];
    const Vector3 given = Vector3::of(positions + index * width, width);
    if (!given.is_finite()) {
      return PairFault::raise(list.fault, PairFault::NonFinitePosition, index);
    }
    if (is_far(lattice, given)) return PairFault::raise(list.fault, PairFault::FarPosition, index);

    Vector3 cells = {};
    for (int axis = 0; axis < kSpace; ++axis) {
      if (lattice.bins[axis] == 0) continue;
      cells = cells + lattice.multiples[axis] *
                          std::floor(lattice.to_bins[axis].dot(given) / lattice.bins[axis]);
    }
    AtomHome home = {{}, static_cast<int32_t>(system)};
    for (int axis = 0; axis < kSpace; ++axis) {
      // A skewed cell can multiply a shift past what int32 holds.
      if (std::abs(cells[axis]) > 0x1p29) {
        return PairFault::raise(list.fault, PairFault::FarPosition, index);
      }
      home.shift.cells[axis] = static_cast<int32_t>(cells[axis]);
    }
    const Vector3 wrapped = given - lattice.offset_of(home.shift);
    int64_t bin[kSpace] = {};
    for (int axis = 0; axis < kSpace; ++axis) {
      double place = std::floor(lattice.coordinate(axis, wrapped));
      if (lattice.bins[axis] > 0) {
        place = std::fmin(std::fmax(place, 0.0), lattice.bins[axis] - 1.0);
      }
      bin[axis] = static_cast<int64_t>(place);
    }
    const BinTable table(lattice, system, list.systems.span(system));
    const int64_t slot = table.slot(table.row_start(bin[1], bin[2]), bin[0]);
    arrivals[index] = {{wrapped, static_cast<int32_t>(index), BinTable::row_tag(bin[1], bin[2])},
                       home,
                       slot,
                       add_atomically(list.starts + slot + 1, int64_t{1})};
  }

 private:
  // Beyond this, rounding could outgrow the margin.
  TORCH_KNN_PORTABLE static bool is_far(const Lattice& lattice, const Vector3& position) {
    if (!lattice.is_periodic()) return false;
    for (int axis = 0; axis < kSpace; ++axis) {
      const double extent = lattice.to_bins[axis].absolute().dot(position.absolute());
      const double bins = lattice.bins[axis] > 0 ? lattice.bins[axis] : 0x1p20;
      if (!(extent <= bins * kMaxCellsAway)) return true;
    }
    return false;
  }
};

// An item is an atom.
struct ListMembers {
  const int64_t* starts;
  const Arrival* arrivals;
  int32_t* members;

  TORCH_KNN_PORTABLE void operator()(int64_t index) const {
    const Arrival& arrival = arrivals[index];
    if (arrival.slot >= 0) members[starts[arrival.slot] + arrival.turn] = arrival.atom.index;
  }
};

// An item is an atom. Its place follows from the indices in its slot, and so repeats.
struct PlaceAtoms {
  CellList list;
  const Arrival* arrivals;
  const int32_t* members;

  TORCH_KNN_PORTABLE void operator()(int64_t index) const {
    const Arrival& arrival = arrivals[index];
    if (arrival.slot < 0) return;
    const int64_t begin = list.starts[arrival.slot];
    const int64_t end = list.starts[arrival.slot + 1];
    int64_t place = begin;
    for (int64_t other = begin; other < end; ++other) place += members[other] < index ? 1 : 0;
    list.atoms[place] = arrival.atom;
    list.rough_atoms[place] = RoughAtom::of(arrival.atom.position, arrival.atom.row_tag);
    list.homes[place] = arrival.home;
  }
};

}  // namespace torch_knn
