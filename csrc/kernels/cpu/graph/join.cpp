#include <algorithm>
#include <array>
#include <span>
#include <thread>

#include "kernels/cpu/graph/graph.h"

namespace torch_knn::cpu {
namespace {

using graph::kGroupRows;
using Vector = Lanes<float, 32>::Vector;

constexpr int64_t kCount = Lanes<float, 32>::kCount;
constexpr int64_t kLineKeys = 8;
constexpr int kOwn = 2;
constexpr int kOthers = 4;

// Only a list's last cell is read without its lock.
TORCH_KNN_INLINE void offer(uint64_t* cells, int64_t length, std::atomic_flag& lock,
                            std::span<const uint64_t> keys) {
  while (lock.test_and_set(std::memory_order_acquire)) std::this_thread::yield();
  for (const uint64_t key : keys) {
    int64_t place = 0;
    for (int64_t i = 0; i < length; ++i) place += cells[i] < key ? 1 : 0;
    if (place == length || cells[place] == key) continue;
    std::atomic_ref(cells[length - 1])
        .store(place + 1 < length ? cells[length - 2] : key, std::memory_order_relaxed);
    if (place + 1 == length) continue;
    std::copy_backward(cells + place, cells + length - 2, cells + length - 1);
    cells[place] = key;
  }
  lock.clear(std::memory_order_release);
}

// Every pair takes the same steps, so it has the same bits wherever it meets.
TORCH_KNN_INLINE void measure_tile(const float* const* own, const float* const* others,
                                   int64_t width, float* squares, int64_t stride) {
  Vector sums[kOwn * kOthers] = {};
  int64_t column = 0;
  for (; column + kCount <= width; column += kCount) {
    Vector left[kOwn];
#pragma GCC unroll 2
    for (int i = 0; i < kOwn; ++i) load(left[i], own[i] + column);
#pragma GCC unroll 4
    for (int j = 0; j < kOthers; ++j) {
      Vector right;
      load(right, others[j] + column);
#pragma GCC unroll 2
      for (int i = 0; i < kOwn; ++i) sums[i * kOthers + j] += (left[i] - right) * (left[i] - right);
    }
  }
  // Halves the lanes of two sums at a time, so that one vector ends with all the totals.
#pragma GCC unroll 3
  for (int left = kOwn * kOthers / 2; left > 0; left /= 2) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < left; ++i) {
      const Vector& a = sums[2 * i];
      const Vector& b = sums[2 * i + 1];
      sums[i] = Vector{a[0], a[2], a[4], a[6], b[0], b[2], b[4], b[6]} +
                Vector{a[1], a[3], a[5], a[7], b[1], b[3], b[5], b[7]};
    }
  }
  for (; column < width; ++column) {
    Vector steps;
#pragma GCC unroll 8
    for (int i = 0; i < kOwn * kOthers; ++i) {
      steps[i] = own[i / kOthers][column] - others[i % kOthers][column];
    }
    sums[0] += steps * steps;
  }
  std::array<float, kCount> totals;  // NOLINT(*-member-init)
  store(totals.data(), sums[0]);
  for (int64_t i = 0; i < kOwn; ++i) {
    std::copy_n(&totals[i * kOthers], kOthers, squares + i * stride);
  }
}

TORCH_KNN_INLINE void join_group(const graph::Join& join, const graph::Group& group,
                                 std::atomic_flag* locks) {
  std::array<const float*, kGroupRows + kOthers> rows{};
  for (int i = 0; i < group.size + kOthers; ++i) {
    rows[i] = join.values + group.rows[std::min(i, group.size - 1)] * join.width;
  }
  // Filled above the diagonal, for the fresh rows.
  float squares[kGroupRows][kGroupRows + kOthers];
  for (int first = 0; first < group.fresh; first += kOwn) {
    for (int other = first + 1; other < group.size; other += kOthers) {
      measure_tile(&rows[first], &rows[other], join.width, &squares[first][other],
                   kGroupRows + kOthers);
    }
  }
  for (int i = 0; join.is_zero != nullptr && i < group.size; ++i) {
    if (!join.is_zero[group.rows[i]]) continue;
    for (int j = 0; j < group.size; ++j) {
      squares[i][j] = squares[j][i] = graph::Join::kZeroRowSquare;
    }
  }

  for (int to = 0; to < group.size; ++to) {
    uint64_t* cells = join.lists[group.rows[to]];
    const uint64_t worst =
        std::atomic_ref(cells[join.lists.length - 1]).load(std::memory_order_relaxed);
    uint64_t keys[kGroupRows];
    size_t count = 0;
    const auto propose = [&](int from, float square) {
      keys[count] = graph::key_of(square, group.rows[from]);
      count += keys[count] < worst ? 1 : 0;
    };
    for (int from = 0; from < std::min(to, group.fresh); ++from) propose(from, squares[from][to]);
    for (int from = to + 1; to < group.fresh && from < group.size; ++from) {
      propose(from, squares[to][from]);
    }
    if (count > 0) offer(cells, join.lists.length, locks[group.rows[to]], {keys, count});
  }
}

// Asks for the rows and lists of a group, whose turn comes next.
TORCH_KNN_INLINE void prefetch(const graph::Join& join, const graph::Group& group) {
  for (int i = 0; i < group.size && group.fresh > 0; ++i) {
    prefetch_row(join.values + group.rows[i] * join.width, join.width);
    for (int64_t cell = join.lists.length - 1; cell > -kLineKeys; cell -= kLineKeys) {
      __builtin_prefetch(join.lists[group.rows[i]] + std::max<int64_t>(cell, 0), 1);
    }
  }
}

TORCH_KNN_INLINE void join_all(const graph::Join& join, Span groups, std::atomic_flag* locks) {
  for (int64_t i = groups.begin; i < groups.begin + groups.size; ++i) {
    if (i + 1 < join.count) prefetch(join, join.groups[i + 1]);
    if (join.groups[i].fresh > 0 && join.groups[i].size > 1) {
      join_group(join, join.groups[i], locks);
    }
  }
}

}  // namespace

void join_groups(const graph::Join& join, Span groups, std::atomic_flag* locks,
                 InstructionSet instructions) {
  run_with<join_all>(instructions, join, groups, locks);
}

}  // namespace torch_knn::cpu
