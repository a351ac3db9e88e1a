#pragma once

// What NN-descent does between its joins (Dong, Charikar and Li, 2011). An item is a row.

#include "kernels/common/graph/join.h"
#include "kernels/common/portable.h"
#include "kernels/common/random.h"

namespace torch_knn::graph {

// A group has up to this many each of new, reverse new, old and reverse old neighbours.
inline constexpr int kSampled = kGroupRows / 4;

// Appends a row, unless it is among the first `known`.
TORCH_KNN_PORTABLE inline void add_once(Group& group, int32_t& size, int32_t known, int32_t row) {
  int32_t matches = 0;
  for (int32_t i = 0; i < known; ++i) matches += group.rows[i] == row ? 1 : 0;
  group.rows[size] = row;
  size += matches == 0 ? 1 : 0;
}

// Pairs each row with some of its given neighbours. Those out of range are passed over.
struct GivenGroups {
  const int64_t* indices;
  int64_t rows;
  int64_t columns;
  int64_t first_column;
  Group* groups;

  TORCH_KNN_PORTABLE void operator()(int64_t row) const {
    Group& group = groups[row];
    int32_t size = 1;
    group.rows[0] = static_cast<int32_t>(row);
    for (int64_t i = first_column; i < columns && i < first_column + kGroupRows - 1; ++i) {
      const int64_t other = indices[row * columns + i];
      if (other >= 0 && other < rows) add_once(group, size, size, static_cast<int32_t>(other));
    }
    group.size = size;
    group.fresh = 1;
  }
};

// Pairs each row whose list has room with scattered others. Steps from 1 on give distinct ones.
struct FillingGroups {
  Lists lists;
  int64_t stride;  // Has no factor in common with the rows.
  int64_t first_step;
  Group* groups;

  TORCH_KNN_PORTABLE void operator()(int64_t row) const {
    Group& group = groups[row];
    const bool has_room = lists[row][lists.length - 1] == kNoKey<uint64_t>;
    int32_t size = 1;
    group.rows[0] = static_cast<int32_t>(row);
    for (int64_t step = first_step; has_room && step <= lists.length && size < kGroupRows; ++step) {
      group.rows[size++] = static_cast<int32_t>((row + step * stride) % lists.rows);
    }
    group.size = size;
    group.fresh = 1;
  }
};

struct Samples {
  static constexpr uint32_t kIsNew = 0x80000000U;
  static constexpr int kBucketCells = 4;

  Lists lists;
  uint32_t* known;  // Each list's rows as of the last iteration, with kIsNew until they are joined.
  uint32_t* reverse;     // [row][new, old][kSampled], empty at first.
  const int32_t* order;  // Rows that are near in this one are joined together, and share the cache.
  Group* groups;
  uint64_t key;

  // Cells keep the least, so each row turns the others' numbers by a random amount of its own.
  TORCH_KNN_PORTABLE uint32_t turn_of(int64_t row) const {
    return static_cast<uint32_t>(mix_bits(key + row) >> 33U);
  }

  TORCH_KNN_PORTABLE void point_back(uint32_t target, int64_t source, bool is_new) const {
    const uint32_t turned = (static_cast<uint32_t>(source) + turn_of(target)) & ~kIsNew;
    const uint32_t scrambled = (turned * kScramble) & ~kIsNew;
    const uint32_t bucket = (scrambled >> 16U) % (kSampled / kBucketCells);
    keep_least(cells_of(target, is_new) + int64_t{bucket} * kBucketCells, kBucketCells, scrambled);
  }

  // A CPU's atomics wait for their memory one at a time.
  TORCH_KNN_PORTABLE void prefetch([[maybe_unused]] uint32_t target,
                                   [[maybe_unused]] bool is_new) const {
#ifndef __CUDA_ARCH__
    __builtin_prefetch(cells_of(target, is_new), 1);
#endif
  }

  TORCH_KNN_PORTABLE int32_t source_in(uint32_t cell, int64_t target) const {
    return static_cast<int32_t>((cell * kUnscramble - turn_of(target)) & ~kIsNew);
  }

  TORCH_KNN_PORTABLE uint32_t* cells_of(int64_t row, bool is_new) const {
    return reverse + (2 * row + (is_new ? 0 : 1)) * kSampled;
  }

  static constexpr uint32_t kScramble = 0x9e3779b1U;
  static constexpr uint32_t kUnscramble = 0x0e8b2f51U;
  static_assert(kScramble * kUnscramble == 1);
};

// Marks the neighbours that came since the last iteration, and counts those not yet joined.
struct MarkNew {
  struct Total {
    int64_t count = 0;

    TORCH_KNN_PORTABLE void add(const Total& other) { count += other.count; }
  };

  Samples samples;
  int64_t* result;

  TORCH_KNN_PORTABLE Total operator()(int64_t row) const {
    const uint64_t* keys = samples.lists[row];
    uint32_t* known = samples.known + row * samples.lists.length;
    const auto is_at = [&](int64_t place, int64_t i) {
      return (known[place] & ~Samples::kIsNew) == tag_in(keys[i]);
    };
    // Those that stayed are the first of the known ones, in the same order.
    int64_t stayed = 0;
    for (int64_t i = 0; i < samples.lists.length; ++i) stayed += is_at(stayed, i) ? 1 : 0;
    Total total;
    for (int64_t i = samples.lists.length - 1; i >= 0; --i) {
      known[i] =
          stayed > 0 && is_at(stayed - 1, i) ? known[--stayed] : tag_in(keys[i]) | Samples::kIsNew;
      total.count += known[i] >> 31U;
    }
    return total;
  }

  TORCH_KNN_PORTABLE void finish(const Total& total) const { *result = total.count; }
};

// Takes the nearest new neighbours and a random run of the old ones, and tells them so. The old
// ones wait at the group's end. An item is a place in the order.
struct SampleForward {
  Samples samples;

  TORCH_KNN_PORTABLE void operator()(int64_t place) const {
    const int64_t row = samples.order ? samples.order[place] : place;
    const int64_t length = samples.lists.length;
    uint32_t* known = samples.known + row * length;
    Group& group = samples.groups[place];
    int32_t old = 0;
    for (int64_t i = 0, at = samples.turn_of(row) % length; i < length && old < kSampled; ++i) {
      if ((known[at] & Samples::kIsNew) == 0) {
        group.rows[kGroupRows - kSampled + old++] = static_cast<int32_t>(known[at]);
        samples.prefetch(known[at], /*is_new=*/false);
      }
      at = at + 1 == length ? 0 : at + 1;
    }
    int32_t fresh = 0;
    for (int64_t i = 0; i < length && fresh < kSampled; ++i) {
      if ((known[i] & Samples::kIsNew) == 0) continue;
      known[i] &= ~Samples::kIsNew;
      group.rows[fresh++] = static_cast<int32_t>(known[i]);
      samples.prefetch(known[i], /*is_new=*/true);
    }
    for (int32_t i = 0; i < old; ++i) {
      samples.point_back(group.rows[kGroupRows - kSampled + i], row, /*is_new=*/false);
    }
    for (int32_t i = 0; i < fresh; ++i) samples.point_back(group.rows[i], row, /*is_new=*/true);
    group.fresh = fresh;
    group.size = fresh + old;
  }
};

// Completes each group with the reverse neighbours, and empties their cells.
struct SampleReverse {
  Samples samples;

  TORCH_KNN_PORTABLE void operator()(int64_t place) const {
    const int64_t row = samples.order ? samples.order[place] : place;
    Group& group = samples.groups[place];
    const int32_t old = group.size - group.fresh;
    int32_t size = group.fresh;
    const auto take_reverse = [&](bool is_new) {
      uint32_t* cells = samples.cells_of(row, is_new);
      const int32_t known = size;
      for (int i = 0; i < kSampled; ++i) {
        if (cells[i] != kNoKey<uint32_t> && (is_new || known > 0)) {
          add_once(group, size, known, samples.source_in(cells[i], row));
        }
        cells[i] = kNoKey<uint32_t>;
      }
    };
    take_reverse(true);
    const int32_t fresh = size;
    for (int32_t i = 0; i < old && fresh > 0; ++i) {
      add_once(group, size, fresh, group.rows[kGroupRows - kSampled + i]);
    }
    take_reverse(false);
    group.fresh = fresh;
    group.size = size;
  }
};

}  // namespace torch_knn::graph
