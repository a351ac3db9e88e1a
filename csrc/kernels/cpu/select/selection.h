#pragma once

#include <algorithm>
#include <memory_resource>
#include <vector>

#include "kernels/common/problem.h"
#include "kernels/cpu/distance/measure.h"

namespace torch_knn::cpu {

// Puts a candidate into a heap whose worst is on top, if it precedes that one.
template <class AnyCandidate>
void replace_worst(AnyCandidate* heap, int64_t size, AnyCandidate candidate) {
  if (!(candidate < heap[0])) return;
  int64_t hole = 0;
  for (int64_t child = 1; child < size; child = 2 * hole + 1) {
    if (child + 1 < size && heap[child] < heap[child + 1]) ++child;
    if (!(candidate < heap[child])) break;
    heap[hole] = heap[child];
    hole = child;
  }
  heap[hole] = candidate;
}

template <class T>
struct AllWithin {
  std::pmr::vector<std::pmr::vector<Candidate<T>>> lists;  // Of each query.
};

// The first k candidates so far of each query in a run of one item's queries, or if the search asks
// for that, all within its radius.
template <class T>
class Selection {
 public:
  static constexpr bool kIsMutual = false;

  Selection(const Search<T>& search, const Item& item, Span queries, InstructionSet instructions,
            std::pmr::memory_resource* memory, const int64_t* order = nullptr)
      : search_(search),
        item_(item),
        queries_(queries),
        order_(order),
        measure_(search.metric, search.query.width, instructions),
        rows_(search, instructions, queries.size),
        k_(std::max<int64_t>(1, std::min(search.k, item.corpus.size))),
        heaps_(queries.size * k_, Candidate<T>::padding(), memory),
        within_(search.all_within ? queries.size : 0, memory) {}

  const Search<T>& search() const { return search_; }
  const Item& item() const { return item_; }
  std::pmr::memory_resource* memory() const { return heaps_.get_allocator().resource(); }
  int64_t size() const { return queries_.size; }
  int64_t query_row(int64_t query) const { return item_.query_begin + offset_of(query); }

  const Measure<T>& measure() const { return measure_; }

  // The k-th best; padding while fewer are known.
  Candidate<T> worst(int64_t query) const { return heaps_[query * k_]; }
  T limit(int64_t query) const { return std::min(worst(query).rank, search_.radius); }

  // These take a query and a corpus row that both take part.

  bool allows(int64_t query, int64_t index) const {
    return !search_.is_excluded_self(offset_of(query), index) &&
           search_.groups_allow(search_.query_labels.query_group(query_row(query)),
                                search_.corpus_labels.corpus_group(item_.corpus.begin + index));
  }

  T rank(int64_t query, int64_t index, PairReader<T>& rows) const {
    return rank_of(measure_(rows.query[query_row(query)], rows.corpus[item_.corpus.begin + index]),
                   search_.largest);
  }

  void consider(int64_t query, int64_t index) {
    if (!allows(query, index)) return;
    offer(query, {rank(query, index, rows_), static_cast<uint32_t>(index)});
  }

  // Takes in the same queries' selection from other corpus rows.
  void merge(const Selection& other) {
    for (int64_t i = 0; i < queries_.size * k_; ++i) offer(i / k_, other.heaps_[i]);
    for (int64_t query = 0; query < std::ssize(within_); ++query) {
      for (const Candidate<T> candidate : other.within_[query]) offer(query, candidate);
    }
  }

  // Ends the selection of these queries.
  void write(Span queries) {
    for (int64_t query = queries.begin; query < queries.begin + queries.size; ++query) {
      if (search_.all_within) write_within(query);
      Candidate<T>* heap = &heaps_[query * k_];
      std::sort(heap, heap + k_);
      for (int64_t column = 0; column < search_.k; ++column) {
        search_.output().write(item_.output.begin + offset_of(query), column,
                               column < k_ ? heap[column] : Candidate<T>::padding(),
                               item_.index_base);
      }
    }
  }

  void offer(int64_t query, Candidate<T> candidate) {
    if (!search_.all_within) return replace_worst(&heaps_[query * k_], k_, candidate);
    if (candidate.rank <= search_.radius && !candidate.is_padding()) {
      within_[query].push_back(candidate);
    }
  }

 private:
  void write_within(int64_t query) {
    auto& list = search_.all_within->lists[item_.output.begin + offset_of(query)];
    list = within_[query];
    std::sort(list.begin(), list.end());
    for (Candidate<T>& entry : list) entry.index += static_cast<uint32_t>(item_.index_base);
  }

  int64_t offset_of(int64_t query) const {
    return order_ ? order_[queries_.begin + query] : queries_.begin + query;
  }

  const Search<T>& search_;
  Item item_;
  Span queries_;          // Within the item, or within the order.
  const int64_t* order_;  // Of the item's queries; null for their own.
  Measure<T> measure_;
  PairReader<T> rows_;
  int64_t k_;
  std::pmr::vector<Candidate<T>> heaps_;  // The worst of each is on top.
  std::pmr::vector<std::pmr::vector<Candidate<T>>> within_;
};

}  // namespace torch_knn::cpu
