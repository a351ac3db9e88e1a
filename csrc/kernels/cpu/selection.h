#pragma once

#include <algorithm>
#include <memory_resource>
#include <vector>

#include "kernels/common/problem.h"
#include "kernels/cpu/measure.h"

namespace torch_knn::cpu {

// The first k candidates so far of each query in a run of one item's queries.
template <class T>
class Selection {
 public:
  Selection(const Search<T>& search, const Item& item, Span queries, InstructionSet instructions,
            std::pmr::memory_resource* memory)
      : search_(search),
        item_(item),
        queries_(queries),
        measure_(search.metric, search.query.width, instructions),
        k_(std::max<int64_t>(1, std::min(search.k, item.corpus.size))),
        heaps_(queries.size * k_, Candidate<T>::padding(), memory) {}

  const Search<T>& search() const { return search_; }
  const Item& item() const { return item_; }
  std::pmr::memory_resource* memory() const { return heaps_.get_allocator().resource(); }
  int64_t size() const { return queries_.size; }
  int64_t query_row(int64_t query) const { return item_.query_begin + queries_.begin + query; }

  // The k-th best; padding while fewer are known.
  Candidate<T> limit(int64_t query) const { return heaps_[query * k_]; }

  // Takes a query and a corpus row that both take part. Returns whether the pair was kept.
  bool consider(int64_t query, int64_t index) {
    const int64_t row = query_row(query);
    const int64_t corpus_row = item_.corpus.begin + index;
    if (search_.is_excluded_self(queries_.begin + query, index) ||
        !search_.groups_allow(search_.query_group(row), search_.corpus_group(corpus_row))) {
      return false;
    }
    const T distance = measure_(search_.query[row], search_.corpus[corpus_row]);
    return offer(query, {rank_of(distance, search_.largest), static_cast<uint32_t>(index)});
  }

  // Takes in the same queries' selection from other corpus rows.
  void merge(const Selection& other) {
    for (int64_t i = 0; i < queries_.size * k_; ++i) offer(i / k_, other.heaps_[i]);
  }

  // Ends the selection.
  void write() {
    for (int64_t query = 0; query < queries_.size; ++query) {
      Candidate<T>* heap = &heaps_[query * k_];
      std::sort(heap, heap + k_);
      for (int64_t column = 0; column < search_.k; ++column) {
        search_.write(item_.output.begin + queries_.begin + query, column,
                      column < k_ ? heap[column] : Candidate<T>::padding(), item_.index_base);
      }
    }
  }

 private:
  bool offer(int64_t query, Candidate<T> candidate) {
    Candidate<T>* heap = &heaps_[query * k_];
    if (!(candidate < heap[0])) return false;
    int64_t hole = 0;
    for (int64_t child = 1; child < k_; child = 2 * hole + 1) {
      if (child + 1 < k_ && heap[child] < heap[child + 1]) ++child;
      if (!(candidate < heap[child])) break;
      heap[hole] = heap[child];
      hole = child;
    }
    heap[hole] = candidate;
    return true;
  }

  const Search<T>& search_;
  Item item_;
  Span queries_;  // Within the item.
  Measure<T> measure_;
  int64_t k_;
  std::pmr::vector<Candidate<T>> heaps_;  // The worst of each is on top.
};

}  // namespace torch_knn::cpu
