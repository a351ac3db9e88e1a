#pragma once

// The walk over all that lies within the cutoff of one atom, periodic images too.

#include "kernels/common/for_each_bit.h"
#include "kernels/common/parallel_for.h"
#include "kernels/common/points/rough_ball.h"

namespace torch_knn {

// The order of an atom's neighbours: by distance, then by index, then by shift.
struct PairKey {
  static constexpr int64_t kTiesPerIndex = uint64_t{1} << 32U;

  double square;
  int64_t tie;

  TORCH_KNN_PORTABLE static PairKey of(double square, int32_t index, int32_t image) {
    return {square, index * kTiesPerIndex + image};
  }

  TORCH_KNN_PORTABLE bool operator<(const PairKey& other) const {
    return square < other.square || (square == other.square && tie < other.tie);
  }

  // Half of all possible keys between the two lie before it.
  TORCH_KNN_PORTABLE PairKey halfway_to(const PairKey& later) const {
    constexpr uint64_t kSign = uint64_t{1} << 63U;
    const auto number = [&](const PairKey& key) {
      return __uint128_t{bits_of(key.square)} << 64U | (static_cast<uint64_t>(key.tie) ^ kSign);
    };
    const __uint128_t middle = (number(*this) + number(later)) / 2;
    return {from_bits<double>(static_cast<uint64_t>(middle >> 64U)),
            static_cast<int64_t>(static_cast<uint64_t>(middle) ^ kSign)};
  }
};

// An image of an atom, as seen from another.
struct Sighting {
  bool is_neighbor;  // If not, the rest means nothing.
  int32_t place;
  int32_t index;
  int32_t image;  // The number of the shift between the wrapped positions.
  double square;

  TORCH_KNN_PORTABLE PairKey key() const { return PairKey::of(square, index, image); }
};

// Some of 32 consecutive places, in one image.
struct Stretch {
  int32_t first;
  uint32_t bits;
  int32_t image;
};

template <class Team>
concept LoneTeam = std::is_same_v<Team, OneThread> || std::is_same_v<Team, OneLane>;

// In this order, the opposite pair has exactly the opposite vector.
TORCH_KNN_PORTABLE inline Vector3 vector_between(const BinnedAtom& own, const BinnedAtom& other,
                                                 const Vector3& offset) {
  return (other.position - own.position) + offset;
}

class Surroundings {
 public:
  TORCH_KNN_PORTABLE Surroundings(const CellList& list, int64_t place, double cutoff)
      : list_(list),
        place_(static_cast<int32_t>(place)),
        atom_(list.atoms[place]),
        system_(list.homes[place].system),
        lattice_(list.lattices[system_]),
        places_(list.systems.span(system_)),
        table_(lattice_, system_, places_),
        cutoff_(cutoff) {
    for (int axis = 0; axis < kSpace; ++axis) {
      centre_[axis] = lattice_.coordinate(axis, atom_.position);
      first_[axis] = bin_at(centre_[axis] - lattice_.reach[axis]);
      int64_t last = bin_at(centre_[axis] + lattice_.reach[axis]);
      if (axis == 0) {
        first_[0] = image_of(0, first_[0]);
        last = image_of(0, last);
      }
      counts_[axis] = static_cast<uint32_t>(last - first_[axis] + 1);
    }
  }

  TORCH_KNN_PORTABLE int32_t index() const { return atom_.index; }

  // The whole team calls visit(sighting) together, each member with a sighting of its own.
  template <class Team, class Visit>
  TORCH_KNN_PORTABLE void walk(Team team, const Visit& visit) const {
    const uint32_t runs = counts_[0] * counts_[1] * counts_[2];
    for (uint32_t first_run = 0; first_run < runs; first_run += Team::kSize) {
      const uint32_t number = first_run + team.rank();
      const uint32_t row = number / counts_[0];
      const Run own =
          number < runs ? run(number % counts_[0], row % counts_[1], row / counts_[1]) : Run{};
      const Vector3 own_offset = lattice_.offset_of(own.image);
      const int before = team.sum_before(own.size);
      const int total = team.sum(own.size);
      // Runs are short, so the members take their atoms as one sequence.
      for (int first = 0; first < total; first += Team::kSize) {
        const bool exists = first + team.rank() < total;
        const int turn = exists ? first + team.rank() : first;
        int owner = 0;
        for (int step = Team::kSize / 2; step > 0; step /= 2) {
          owner += team.from(owner + step, before) <= turn ? step : 0;
        }
        const int32_t place = place_in_run(team.from(owner, own.begin - before), turn);
        const Vector3 offset = {{team.from(owner, own_offset[0]), team.from(owner, own_offset[1]),
                                 team.from(owner, own_offset[2])}};
        Sighting seen =
            sight(place, team.from(owner, own.row_tag), team.from(owner, own.image), offset);
        seen.is_neighbor = seen.is_neighbor && exists;
        visit(seen);
      }
    }
  }

  // The same, in the same order.
  template <LoneTeam Team, class Visit>
  TORCH_KNN_PORTABLE void walk(Team team, const Visit& visit) const {
    for_each_look(team, [&](const Run& run, int32_t first, RoughBall::Look look) {
      sight_each(run, first, look.near, visit);
    });
  }

  // Calls take(stretch) for the neighbours that keeps(sighting) accepts, in that order. If it
  // `keeps_all`, few need a second look.
  template <LoneTeam Team, class Keeps, class Take>
  TORCH_KNN_PORTABLE void walk_stretches(Team team, bool keeps_all, const Keeps& keeps,
                                         const Take& take) const {
    for_each_look(team, [&](const Run& run, int32_t first, RoughBall::Look look) {
      const auto drop = [&](int32_t place) {
        const auto bit = static_cast<uint32_t>(place - first);
        if (bit < RoughBall::kAtomsAtOnce) look.near &= ~(1U << bit);
      };
      if (run.image == 0) drop(place_);
      if (!keeps_all || !look.is_sure) {
        sight_each(run, first, look.near, [&](const Sighting& seen) {
          if (!keeps(seen)) drop(seen.place);
        });
      }
      if (look.near != 0) take(Stretch{first, look.near, run.image});
    });
  }

 private:
  // The atoms of consecutive bins in one image of a row.
  struct Run {
    int32_t begin;
    int32_t size;
    uint32_t row_tag;
    int32_t image;
  };

  template <class Take>
  TORCH_KNN_PORTABLE void for_each_run(const Take& take) const {
    for (uint32_t z = 0; z < counts_[2]; ++z) {
      for (uint32_t y = 0; y < counts_[1]; ++y) {
        for (uint32_t image = 0; image < counts_[0]; ++image) take(run(image, y, z));
      }
    }
  }

  // After the system's last place, a run goes on at its first.
  TORCH_KNN_PORTABLE int32_t place_in_run(int64_t begin, int64_t turn) const {
    const int64_t place = begin + turn;
    return static_cast<int32_t>(place < places_.begin + places_.size ? place
                                                                     : place - places_.size);
  }

  TORCH_KNN_PORTABLE Sighting sight(int32_t place, uint32_t row_tag, int32_t image,
                                    const Vector3& offset) const {
    const BinnedAtom other = list_.atoms[place];
    const Vector3 vector = vector_between(atom_, other, offset);
    const double square = vector.dot(vector);
    const bool is_other = other.row_tag == row_tag && (other.index != atom_.index || image != 0);
    return {is_other && square < cutoff_ * cutoff_, place, other.index, image, square};
  }

  template <class Visit>
  TORCH_KNN_PORTABLE void sight_each(const Run& run, int32_t first, uint32_t bits,
                                     const Visit& visit) const {
    const Vector3 offset = lattice_.offset_of(run.image);
    for_each_bit(bits, [&](int bit) { visit(sight(first + bit, run.row_tag, run.image, offset)); });
  }

  // Calls take(run, first place, look) for each piece of the run.
  template <class Take>
  TORCH_KNN_PORTABLE void look_along(const Run& run, const Take& take) const {
    if (run.size == 0) return;
    const RoughBall ball(atom_.position, lattice_.offset_of(run.image), cutoff_, run.row_tag);
    const auto end = static_cast<int32_t>(places_.begin + places_.size);
    for (int32_t first = run.begin, left = run.size; left > 0;) {
      if (first == end) first = static_cast<int32_t>(places_.begin);
      int32_t count = left < RoughBall::kAtomsAtOnce ? left : RoughBall::kAtomsAtOnce;
      count = count < end - first ? count : end - first;
      take(run, first, ball.look_at(list_.rough_atoms + first, count));
      first += count;
      left -= count;
    }
  }

  template <class Take>
  TORCH_KNN_PORTABLE void for_each_look(OneLane /*team*/, const Take& take) const {
    for_each_run([&](const Run& run) { look_along(run, take); });
  }

  // It fetches runs ahead.
  template <class Take>
  void for_each_look(OneThread /*team*/, const Take& take) const {
    constexpr int kRunsAtOnce = 32;
    Run runs[kRunsAtOnce];  // NOLINT(*-member-init)
    int count = 0;
    const auto flush = [&] {
      for (int i = 0; i < count; ++i) look_along(runs[i], take);
      count = 0;
    };
    for_each_run([&](const Run& run) {
      runs[count] = run;
      __builtin_prefetch(list_.rough_atoms + run.begin);
      count += run.size > 0 ? 1 : 0;
      if (count == kRunsAtOnce) flush();
    });
    flush();
  }

  TORCH_KNN_PORTABLE static int64_t bin_at(double coordinate) {
    const auto truncated = static_cast<int64_t>(coordinate);
    return truncated - (static_cast<double>(truncated) > coordinate ? 1 : 0);
  }

  TORCH_KNN_PORTABLE int32_t image_of(int axis, int64_t bin) const {
    const int32_t bins = lattice_.bins[axis];
    if (bins == 0 || (bin >= 0 && bin < bins)) return 0;
    const auto narrow = static_cast<int32_t>(bin);
    return narrow >= 0 ? narrow / bins : (narrow + 1) / bins - 1;
  }

  // The square of a bin's distance along an axis, in units of the cutoff.
  TORCH_KNN_PORTABLE float gap_square(int axis, int64_t bin) const {
    const auto ahead = static_cast<float>(static_cast<double>(bin) - centre_[axis]);
    const float gap = std::abs(ahead + 0.5F) - static_cast<float>(0.5 + Lattice::kMargin);
    const float share = (gap + std::abs(gap)) / 2 * lattice_.inverse_reach[axis];
    return share * share;
  }

  // The arguments count from the first that are within reach.
  TORCH_KNN_PORTABLE inline __attribute__((always_inline)) Run run(uint32_t image, uint32_t row,
                                                                   uint32_t layer) const {
    int64_t y = first_[1] + row;
    int64_t z = first_[2] + layer;
    double reach = lattice_.reach[0];
    if (lattice_.is_orthogonal) {
      // Only the chord of the ball need be read.
      const float rest = 1.001F - gap_square(1, y) - gap_square(2, z);
      if (rest < 0) return {};
      const double chord = reach * std::sqrt(rest) + Lattice::kMargin;
      reach = chord < reach ? chord : reach;
    }
    const int32_t cells[kSpace] = {static_cast<int32_t>(first_[0] + image), image_of(1, y),
                                   image_of(2, z)};
    y -= int64_t{cells[1]} * lattice_.bins[1];
    z -= int64_t{cells[2]} * lattice_.bins[2];
    int64_t low = bin_at(centre_[0] - reach);
    int64_t high = bin_at(centre_[0] + reach);
    if (const int64_t bins = lattice_.bins[0]; bins > 0) {
      low -= cells[0] * bins;
      high -= cells[0] * bins;
      if (high < 0 || low >= bins) return {};
      low = low < 0 ? 0 : low;
      high = high < bins ? high : bins - 1;
    }
    const uint64_t row_start = table_.row_start(y, z);
    const int64_t first_slot = table_.slot(row_start, low);
    const int64_t last_slot = table_.slot(row_start, high);
    Run run = {};
    for (int axis = 0; axis < kSpace; ++axis) run.image += cells[axis] * lattice_.image_steps[axis];
    run.begin = static_cast<int32_t>(list_.starts[first_slot]);
    run.size = static_cast<int32_t>(list_.starts[last_slot + 1] - run.begin +
                                    (last_slot < first_slot ? places_.size : 0));
    run.row_tag = BinTable::row_tag(y, z);
    return run;
  }

  const CellList& list_;
  int32_t place_;
  BinnedAtom atom_;
  int32_t system_;
  const Lattice& lattice_;
  Span places_;
  BinTable table_;
  double cutoff_;
  double centre_[kSpace] = {};
  // The bins within reach; along the first axis, the images.
  int64_t first_[kSpace] = {};
  uint32_t counts_[kSpace] = {};
};

}  // namespace torch_knn
