#include "kernels/cpu/graph/join.h"

#include <algorithm>
#include <array>
#include <thread>

namespace torch_knn::cpu {
namespace {

using graph::kGroupRows;
using Vector = Lanes<float, 32>::Vector;

constexpr int64_t kCount = Lanes<float, 32>::kCount;
constexpr int kOwn = 2;
constexpr int kOthers = 4;

uint64_t read(uint64_t& cell) { return std::atomic_ref(cell).load(std::memory_order_relaxed); }

// Returns the list's worst key.
uint64_t offer(uint64_t* cells, int64_t length, std::atomic_flag& lock, uint64_t key) {
  // Most offers repeat a key, and find that out without the lock.
  int64_t place = 0;
  for (int64_t left = length; left > 1; left -= left / 2) {
    place += read(cells[place + left / 2]) <= key ? left / 2 : 0;
  }
  if (read(cells[place]) == key) return read(cells[length - 1]);

  while (lock.test_and_set(std::memory_order_acquire)) std::this_thread::yield();
  place = std::lower_bound(cells, cells + length, key) - cells;
  if (place < length && cells[place] != key) {
    for (int64_t i = length - 1; i >= place; --i) {
      std::atomic_ref(cells[i]).store(i > place ? cells[i - 1] : key, std::memory_order_relaxed);
    }
  }
  const uint64_t worst = cells[length - 1];
  lock.clear(std::memory_order_release);
  return worst;
}

// Every pair takes the same steps, so it has the same bits wherever it meets.
TORCH_KNN_INLINE void measure_tile(const float* const* own, const float* const* others,
                                   int64_t width, float (&squares)[kOwn * kOthers]) {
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
      sums[i] = __builtin_shufflevector(sums[2 * i], sums[2 * i + 1], 0, 2, 4, 6, 8, 10, 12, 14) +
                __builtin_shufflevector(sums[2 * i], sums[2 * i + 1], 1, 3, 5, 7, 9, 11, 13, 15);
    }
  }
  for (; column < width; ++column) {
    Vector steps;
#pragma GCC unroll 8
    for (int i = 0; i < kOwn * kOthers; ++i)
      steps[i] = own[i / kOthers][column] - others[i % kOthers][column];
    sums[0] += steps * steps;
  }
  store(squares, sums[0]);
}

TORCH_KNN_INLINE void join_group(const graph::Join& join, const graph::Group& group,
                                 std::atomic_flag* locks) {
  std::array<const float*, kGroupRows + kOthers> rows{};
  std::array<uint64_t, kGroupRows> worst{};
  std::array<bool, kGroupRows> is_zero{};
  for (int i = 0; i < group.size + kOthers; ++i) {
    rows[i] = join.values + group.rows[std::min(i, group.size - 1)] * join.width;
  }
  for (int i = 0; i < group.size; ++i) {
    worst[i] = read(join.lists[group.rows[i]][join.lists.length - 1]);
    is_zero[i] = join.is_zero != nullptr && join.is_zero[group.rows[i]];
  }
  const auto propose = [&](int to, int from, float square) {
    const uint64_t key = graph::key_of(square, group.rows[from]);
    const int32_t row = group.rows[to];
    if (key < worst[to]) worst[to] = offer(join.lists[row], join.lists.length, locks[row], key);
  };
  for (int first = 0; first < group.fresh; first += kOwn) {
    for (int first_other = first + 1; first_other < group.size; first_other += kOthers) {
      float squares[kOwn * kOthers];
      measure_tile(&rows[first], &rows[first_other], join.width, squares);
      for (int i = 0; i < kOwn * kOthers; ++i) {
        const int own = first + i / kOthers;
        const int other = first_other + i % kOthers;
        if (own >= group.fresh || other <= own || other >= group.size) continue;
        const float square =
            is_zero[own] || is_zero[other] ? graph::Join::kZeroRowSquare : squares[i];
        propose(own, other, square);
        propose(other, own, square);
      }
    }
  }
}

// Asks for the start of each row and list of a group, whose turn comes next.
TORCH_KNN_INLINE void prefetch(const graph::Join& join, const graph::Group& group) {
  for (int i = 0; i < group.size && group.fresh > 0; ++i) {
    prefetch_row(join.values + group.rows[i] * join.width, join.width);
    __builtin_prefetch(join.lists[group.rows[i]] + join.lists.length - 1);
  }
}

TORCH_KNN_INLINE void join_all(const graph::Join& join, Span groups, std::atomic_flag* locks) {
  for (int64_t i = groups.begin; i < groups.begin + groups.size; ++i) {
    if (i + 1 < join.count) prefetch(join, join.groups[i + 1]);
    if (join.groups[i].fresh > 0 && join.groups[i].size > 1)
      join_group(join, join.groups[i], locks);
  }
}

TORCH_KNN_AVX2 void join_avx2(const graph::Join& join, Span groups, std::atomic_flag* locks) {
  join_all(join, groups, locks);
}

}  // namespace

void join_groups(const graph::Join& join, Span groups, std::atomic_flag* locks,
                 InstructionSet instructions) {
  if (instructions == InstructionSet::Baseline) {
    join_all(join, groups, locks);
  } else {
    join_avx2(join, groups, locks);
  }
}

}  // namespace torch_knn::cpu
