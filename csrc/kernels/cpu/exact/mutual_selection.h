#pragma once

// A search of one set of rows against itself, in which each pair is scored once and serves both.

#include <array>
#include <atomic>
#include <mutex>

#include "kernels/cpu/select/selection.h"

namespace torch_knn::cpu {

// A selection for all of an item's rows, which threads share. Its result does not depend on the
// order in which pairs arrive.
template <class T>
class MutualSelection {
 public:
  MutualSelection(const Search<T>& search, const Item& item, InstructionSet instructions,
                  std::pmr::memory_resource* memory)
      : all_(search, item, {0, item.output.size}, instructions, memory),
        limits_(item.output.size, memory) {
    for (std::atomic<T>& limit : limits_) limit = kInfinity<T>;
  }

  Selection<T>& all() { return all_; }

  // It may be out of date, and is then too high.
  T limit(int64_t index) const { return limits_[index].load(std::memory_order_relaxed); }

  void consider(int64_t first, int64_t second, PairReader<T>& rows) {
    if (!all_.allows(first, second)) return;
    const T rank = all_.rank(first, second, rows);
    offer(first, {rank, static_cast<uint32_t>(second)});
    if (first != second) offer(second, {rank, static_cast<uint32_t>(first)});
  }

 private:
  void offer(int64_t index, Candidate<T> candidate) {
    if (!(candidate.rank <= limit(index))) return;
    const std::scoped_lock lock(locks_[index % locks_.size()]);
    all_.offer(index, candidate);
    limits_[index].store(all_.limit(index), std::memory_order_relaxed);
  }

  Selection<T> all_;
  std::pmr::vector<std::atomic<T>> limits_;
  std::array<std::mutex, 1021> locks_;
};

// One block of rows as the queries of a scan. Blocks lie on a ring, and each takes its own pairs
// and those with the half of the ring that follows it.
template <class T>
class MutualBlock {
 public:
  static constexpr bool kIsMutual = true;

  MutualBlock(MutualSelection<T>& shared, int64_t block, int64_t block_size,
              InstructionSet instructions)
      : shared_(shared), rows_(shared.all().search(), instructions) {
    const int64_t rows = shared.all().size();
    const int64_t blocks = ceil_div(rows, block_size);
    const int64_t end = block + 1 + (blocks - (block < blocks / 2 ? 0 : 1)) / 2;
    const int64_t begin = block * block_size;
    own_ = {begin, std::min(block_size, rows - begin)};
    partners_ = {Span{begin, std::min(end * block_size, rows) - begin},
                 Span{0, std::max<int64_t>(end - blocks, 0) * block_size}};
  }

  const std::array<Span, 2>& partners() const { return partners_; }

  const Search<T>& search() const { return shared_.all().search(); }
  const Item& item() const { return shared_.all().item(); }
  std::pmr::memory_resource* memory() const { return shared_.all().memory(); }
  int64_t size() const { return own_.size; }
  int64_t query_row(int64_t query) const { return shared_.all().query_row(own_.begin + query); }
  T limit(int64_t query) const { return shared_.limit(own_.begin + query); }
  T limit_of_row(int64_t index) const { return shared_.limit(index); }

  void consider(int64_t query, int64_t index) {
    const int64_t own = own_.begin + query;
    if (index < own_.begin || index >= own) shared_.consider(own, index, rows_);
  }

 private:
  MutualSelection<T>& shared_;
  PairReader<T> rows_;
  Span own_ = {};
  std::array<Span, 2> partners_ = {};
};

}  // namespace torch_knn::cpu
