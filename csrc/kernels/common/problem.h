#pragma once

// The work that hosts hand to kernels of either back end, as raw pointers.

#include <cstdint>

#include "kernels/common/items.h"
#include "kernels/common/order.h"
#include "kernels/common/pair_grad.h"

namespace torch_knn {

// Which rows of one input take part in a search, and with whom.
struct Labels {
  const bool* mask;
  const int64_t* groups;

  TORCH_KNN_PORTABLE bool takes_part(int64_t row) const { return !mask || mask[row]; }

  // A negative group equals none, so each side maps those to a value that the other never has.
  TORCH_KNN_PORTABLE int64_t query_group(int64_t row) const { return group_or(-2, row); }
  TORCH_KNN_PORTABLE int64_t corpus_group(int64_t row) const { return group_or(-1, row); }
  TORCH_KNN_PORTABLE int64_t group_or(int64_t none, int64_t row) const {
    return groups && groups[row] >= 0 ? groups[row] : none;
  }
};

// Where selected candidates go, k to a row.
template <class T>
struct Output {
  T* distances;  // Null if not wanted.
  int64_t* indices;
  int64_t k;
  bool largest;
  T max_rank;  // Candidates beyond it become padding.

  TORCH_KNN_PORTABLE void write(int64_t row, int64_t column, Candidate<T> neighbor,
                                int64_t index_base) const {
    if (neighbor.rank > max_rank) neighbor = Candidate<T>::padding();
    if (distances) distances[row * k + column] = rank_of(neighbor.rank, largest);
    indices[row * k + column] = neighbor.is_padding() ? -1 : index_base + neighbor.index;
  }

  TORCH_KNN_PORTABLE Output from_row(int64_t row) const {
    return {distances ? distances + row * k : nullptr, indices + row * k, k, largest, max_rank};
  }
};

namespace cpu {
template <class T>
struct AllWithin;
}  // namespace cpu

template <class T>
struct Search {
  TypedRows<T> query;
  TypedRows<T> corpus;
  Labels query_labels;
  Labels corpus_labels;
  Items items;
  int64_t k;
  Metric metric;
  bool same_group;
  bool largest;
  bool exclude_self;
  T radius;  // Infinite if there is none.
  T* distances;
  int64_t* indices;
  // For the tree alone: all rows within the radius tie at 0, so the first by index are kept.
  bool ties_within_radius = false;
  // For the CPU alone: all rows within the radius go here, and the results are padding.
  cpu::AllWithin<T>* all_within = nullptr;

  // How many neighbours can exist; the columns past them are padding.
  TORCH_KNN_PORTABLE int64_t reachable_k() const {
    return k < items.corpus.max_size ? k : items.corpus.max_size;
  }

  TORCH_KNN_PORTABLE bool groups_allow(int64_t of_query, int64_t of_corpus) const {
    return (of_query == of_corpus) == same_group;
  }

  // Both positions count within the item.
  TORCH_KNN_PORTABLE bool is_excluded_self(int64_t query_offset, int64_t index) const {
    return exclude_self && query_offset == index;
  }

  // Whether masks, groups and the rule on self let a pair count.
  TORCH_KNN_PORTABLE bool is_eligible(const Item& item, int64_t query_offset, int64_t index) const {
    const int64_t query_row = item.query_begin + query_offset;
    const int64_t corpus_row = item.corpus.begin + index;
    return query_labels.takes_part(query_row) && corpus_labels.takes_part(corpus_row) &&
           groups_allow(query_labels.query_group(query_row),
                        corpus_labels.corpus_group(corpus_row)) &&
           !is_excluded_self(query_offset, index);
  }

  // Whether the queries are the corpus rows themselves, item by item.
  TORCH_KNN_PORTABLE bool is_self_search() const {
    return query.is_same(corpus) && query_labels.mask == corpus_labels.mask &&
           query_labels.groups == corpus_labels.groups && items.output.ptr == items.corpus.ptr &&
           items.output.count == items.corpus.count && !items.query_parts && !items.corpus_parts;
  }

  // A pair's place in the order, from the sum of its terms.
  TORCH_KNN_PORTABLE T rank(T sum, TypedRow<T> own, TypedRow<T> row) const {
    return rank_of(distance_from_sum(metric, sum, own, row, query.width), largest);
  }

  // A row, or the best that a box may hold, as the tree orders them.
  TORCH_KNN_PORTABLE Candidate<T> candidate(T distance, uint32_t index) const {
    if (!ties_within_radius) return {distance, index};
    return distance <= radius ? Candidate<T>{0, index} : Candidate<T>::padding();
  }

  TORCH_KNN_PORTABLE Output<T> output() const { return {distances, indices, k, largest, radius}; }
};

enum class Side : uint8_t { Query, Corpus };

TORCH_KNN_PORTABLE constexpr Side opposite(Side side) {
  return side == Side::Query ? Side::Corpus : Side::Query;
}

struct PairRows {
  int64_t query;
  int64_t corpus;  // Negative for padding.
};

// k given corpus rows for each output row of a dense batch.
template <class T>
struct Pairs {
  TypedRows<T> query;
  TypedRows<T> corpus;
  Items items;
  const int64_t* indices;  // Null for all of the corpus rows, in order.
  int64_t k;
  Metric metric;

  TORCH_KNN_PORTABLE int64_t count() const { return items.output.total_size() * k; }

  const TypedRows<T>& side(Side which) const { return which == Side::Query ? query : corpus; }

  TORCH_KNN_PORTABLE Item item_of(int64_t output_row) const {
    return items[output_row / items.output.max_size];
  }

  TORCH_KNN_PORTABLE PairRows rows(const Item& item, int64_t output_row, int64_t pair) const {
    const int64_t index = indices ? indices[pair] : pair - output_row * k;
    return {item.query_row(output_row),
            index >= 0 && index < item.corpus.size ? item.corpus.begin + index : -1};
  }

  TORCH_KNN_PORTABLE PairRows rows(int64_t pair) const {
    return rows(item_of(pair / k), pair / k, pair);
  }

  // The distance of a pair without a corpus row, given the query's from itself. It is NaN if the
  // query is not finite, as in a search, or if the index is out of range.
  TORCH_KNN_PORTABLE T at_padding(int64_t pair, T from_itself) const {
    return indices[pair] == -1 && !std::isnan(from_itself) ? kInfinity<T> : kNaN<T>;
  }
};

template <class T>
struct PairGradients {
  Pairs<T> pairs;
  const T* upstream;
  int64_t upstream_stride;  // 0 for the one broadcast value that a sum hands down; otherwise 1.
  const T* distances;
  // Kernels add to these. They may be the same, and are null where not wanted.
  T* query_gradient;
  T* corpus_gradient;

  TORCH_KNN_PORTABLE T* gradient(Side side) const {
    return side == Side::Query ? query_gradient : corpus_gradient;
  }

  // The gradient on the query row of a pair that is not padding.
  TORCH_KNN_PORTABLE PairGrad<T> pair_grad(int64_t pair, PairRows rows) const {
    return {upstream[pair * upstream_stride], distances[pair], pairs.query[rows.query].inverse_norm,
            pairs.corpus[rows.corpus].inverse_norm};
  }
};

}  // namespace torch_knn
