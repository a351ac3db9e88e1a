#pragma once

// Ties go to the lower index, so of many equal rows only the first few can be anyone's neighbours.
// These four steps mask most of the others. Which ones may vary from run to run, and no result
// does. In each, an item is a row.

#include "kernels/common/atomics.h"
#include "kernels/common/problem.h"
#include "kernels/common/random.h"

namespace torch_knn {

struct CopyCounts {
  int32_t witnesses;
  int32_t masked;  // It stops at about kEnough.

  // Fewer than these are measured in little time.
  static constexpr int32_t kEnough = 128;
};

// Rows that hash alike. Once they are many, one stands for them.
struct CopyBucket {
  int32_t count;
  int32_t original;
  int32_t first_witness;
};

template <class T>
struct Copies {
  static constexpr int kTeamLanes = 8;
  static constexpr int32_t kNone = -1;
  static constexpr int64_t kMaxRows = kLargest<int32_t>;

  TypedRows<T> rows;
  Labels labels;
  Partition items;
  int64_t needed;  // Of each kind of row.
  bool holds_bits;
  // These have an entry for each row.
  int32_t* bucket_of = nullptr;
  CopyBucket* buckets = nullptr;
  // A crowded bucket has `needed` of them. Each is minus the lowest row among a share of the
  // copies.
  int32_t* witnesses = nullptr;
  bool* kept = nullptr;
  CopyCounts* counts = nullptr;

  static Copies of(const Search<T>& search) {
    return {search.corpus, search.corpus_labels, search.items.corpus, search.reachable_k() + 1,
            search.metric.is_binary()};
  }

  // A row that was multiplied by 0 has zeros of both signs, and those give the same distances.
  template <class Value>
  TORCH_KNN_PORTABLE BitsOf<T> key_of(Value value) const {
    const BitsOf<T> bits = bits_of(T(value));
    return bits == kSignBit<T> && !holds_bits ? 0 : bits;
  }

  TORCH_KNN_PORTABLE int64_t crowd() const { return 4 * needed + 32; }

  template <class Team>
  TORCH_KNN_PORTABLE uint64_t hash(int64_t row, Team team) const {
    uint64_t sum = 0;
    rows[row].visit([&](const auto* values) {
      TORCH_KNN_UNROLL
      for (int64_t column = team.rank(); column < rows.width; column += Team::kSize) {
        sum += mix_bits(key_of(values[column]) + column * 0x9e3779b97f4a7c15ULL);
      }
    });
    return derive_key(derive_key(team.sum(sum), items.part_of(row)), labels.corpus_group(row));
  }

  template <class Team>
  TORCH_KNN_PORTABLE bool are_equal(int64_t row, int64_t other, Team team) const {
    int differences = 0;
    rows[row].visit([&]<class Value>(const Value* values) {
      const auto* others = static_cast<const Value*>(rows[other].data);
      TORCH_KNN_UNROLL
      for (int64_t column = team.rank(); column < rows.width; column += Team::kSize) {
        differences += key_of(values[column]) != key_of(others[column]) ? 1 : 0;
      }
    });
    return team.sum(differences) == 0 && items.part_of(row) == items.part_of(other) &&
           labels.corpus_group(row) == labels.corpus_group(other);
  }
};

template <class T>
struct ClearCopies : Copies<T> {
  TORCH_KNN_PORTABLE void operator()(int64_t row) const {
    this->buckets[row].count = 0;
    this->witnesses[row] = -kLargest<int32_t>;
    if (row == 0) *this->counts = {};
  }
};

template <class T>
struct HashCopies : Copies<T> {
  template <class Team>
  TORCH_KNN_PORTABLE void operator()(int64_t row, Team team) const {
    const bool takes_part = this->labels.takes_part(row);
    const auto place =
        static_cast<int32_t>(takes_part ? this->hash(row, team) % this->rows.rows : 0);
    if (team.rank() != 0) return;
    this->bucket_of[row] = takes_part ? place : this->kNone;
    CopyBucket& bucket = this->buckets[place];
    // Looking first spares most copies the wait for a counter that they all share.
    if (!takes_part || load_atomically(&bucket.count) > this->crowd() ||
        add_atomically(&bucket.count, 1) != this->crowd()) {
      return;
    }
    bucket.original = static_cast<int32_t>(row);
    bucket.first_witness =
        add_atomically(&this->counts->witnesses, static_cast<int32_t>(this->needed));
  }
};

template <class T>
struct WitnessCopies : Copies<T> {
  template <class Team>
  TORCH_KNN_PORTABLE void operator()(int64_t row, Team team) const {
    const int32_t place = this->bucket_of[row];
    const bool is_copy = place != this->kNone && this->buckets[place].count > this->crowd() &&
                         this->are_equal(row, this->buckets[place].original, team);
    if (team.rank() != 0) return;
    this->kept[row] = !is_copy;
    if (!is_copy) return;
    raise_atomically(
        this->witnesses + this->buckets[place].first_witness + mix_bits(row) % this->needed,
        static_cast<int32_t>(-row));
  }
};

template <class T>
struct MaskCopies : Copies<T> {
  TORCH_KNN_PORTABLE void operator()(int64_t row) const {
    if (this->kept[row]) {
      this->kept[row] = this->labels.takes_part(row);
      return;
    }
    const int32_t* witnesses = this->witnesses + this->buckets[this->bucket_of[row]].first_witness;
    bool is_early = false;
    for (int64_t i = 0; i < this->needed; ++i) is_early |= -witnesses[i] >= row;
    this->kept[row] = is_early;
    if (!is_early && load_atomically(&this->counts->masked) < CopyCounts::kEnough) {
      add_atomically(&this->counts->masked, 1);
    }
  }
};

}  // namespace torch_knn
