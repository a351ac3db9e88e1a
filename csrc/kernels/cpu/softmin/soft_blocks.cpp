#include "kernels/cpu/softmin/soft_blocks.h"

#include <algorithm>
#include <array>

#include "kernels/cpu/core/interrupt.h"

namespace torch_knn::cpu {
namespace {

// A value for each own row. Loops run along these, so that they go in vectors.
template <class T>
using OfOwnRows = std::array<T, kMostBlockSide>;

template <class T>
TORCH_KNN_INLINE void add_biases(const T* distances, const T* biases, int64_t count,
                                 T* __restrict costs) {
  for (int64_t i = 0; i < count; ++i) costs[i] = Softmin<T>::cost(distances[i], biases[i]);
}

template <class T>
TORCH_KNN_INLINE void exclude_groups(const int64_t* groups, int64_t other, bool same_group,
                                     int64_t count, T* __restrict costs) {
  const int64_t wanted = same_group ? 1 : 0;
  for (int64_t i = 0; i < count; ++i) {
    const T cost = costs[i];
    costs[i] = (groups[i] == other ? 1 : 0) == wanted ? cost : kInfinity<T>;
  }
}

// As SoftSum::add, for a block's queries side by side.
template <class T>
TORCH_KNN_INLINE void add_costs(const T* costs, int64_t others, int64_t count, T rate,
                                SoftSum<T>* sums) {
  OfOwnRows<T> bases;
  bases.fill(kInfinity<T>);
  for (const T* row = costs; row < costs + others * count; row += count) {
    for (int64_t i = 0; i < count; ++i) bases[i] = row[i] < bases[i] ? row[i] : bases[i];
  }
  for (int64_t i = 0; i < count; ++i) {
    sums[i].admit(bases[i], rate);
    bases[i] = sums[i].base;
  }
  OfOwnRows<T> powers = {};
  OfOwnRows<T> moments = {};
  for (const T* row = costs; row < costs + others * count; row += count) {
    for (int64_t i = 0; i < count; ++i) {
      const T exponent = (bases[i] - row[i]) * rate;
      const T power = power_of_two(exponent);
      powers[i] += power;
      moments[i] += power * (power > 0 ? exponent : 0);
    }
  }
  for (int64_t i = 0; i < count; ++i) {
    sums[i].sum += powers[i];
    sums[i].moment += moments[i];
  }
}

// Turns a row of costs into their upstream gradients, and adds those to `sums`.
template <class T>
TORCH_KNN_INLINE void weigh_costs(const T* bases, const T* scales, T rate, int64_t count,
                                  T* __restrict costs, T* __restrict sums) {
  for (int64_t i = 0; i < count; ++i) {
    costs[i] = SoftWeights<T>{bases[i], scales[i]}.at(costs[i], rate);
    sums[i] += costs[i];
  }
}

}  // namespace

template <class T>
SoftBlocks<T>::SoftBlocks(const Softmin<T>& softmin, Side side, int64_t splits, const T* centres,
                          InstructionSet instructions, std::pmr::memory_resource* memory)
    : softmin_(softmin),
      side_(side),
      splits_(splits),
      block_side_(block_side(softmin.search.query.width)),
      centres_(centres),
      instructions_(instructions),
      blocks_(softmin.all_pairs(), side, instructions, memory),
      distances_(std::min(block_side_, softmin.parts(Side::Query).max_size) *
                     std::min(block_side_, softmin.parts(Side::Corpus).max_size),
                 memory),
      costs_(distances_.size(), memory) {}

template <class T>
template <class Visit>
void SoftBlocks<T>::for_each_block(int64_t task, const Visit& visit) {
  const BlockPlace place = softmin_.parts(side_).locate(task / splits_, block_side_);
  const Span own = softmin_.parts(side_).span(place.part);
  if (place.offset >= own.size) return;
  blocks_.hold({own.begin + place.offset, std::min(block_side_, own.size - place.offset)},
               centres_ ? centres_ + place.part * softmin_.search.query.width : nullptr);
  const Span others = softmin_.parts(opposite(side_)).span(place.part);
  const Span split = split_of(others.size, task % splits_, splits_, block_side_);
  for (int64_t first = split.begin; first < split.begin + split.size; first += block_side_) {
    check_interrupt();
    blocks_.meet({others.begin + first, std::min(block_side_, others.size - first)});
    blocks_.measure(distances_.data(), blocks_.own().size);
    fill_costs(place.offset, first);
    visit();
  }
}

// A masked query's costs are never used.
template <class T>
void SoftBlocks<T>::fill_costs(int64_t own_offset, int64_t other_offset) {
  const Search<T>& search = softmin_.search;
  const Span own = blocks_.own();
  const bool is_query = side_ == Side::Query;
  const auto bias_of = [&](int64_t row) {
    return search.corpus_labels.takes_part(row) ? softmin_.biases[row] : kInfinity<T>;
  };
  const auto group_of = [&](bool of_query, int64_t row) {
    return of_query ? search.query_labels.query_group(row) : search.corpus_labels.corpus_group(row);
  };
  OfOwnRows<T> biases;
  OfOwnRows<int64_t> groups;
  for (int64_t i = 0; i < own.size; ++i) {
    biases[i] = is_query ? 0 : bias_of(own.begin + i);
    groups[i] = group_of(is_query, own.begin + i);
  }
  for (int64_t j = 0; j < blocks_.others().size; ++j) {
    const int64_t other = blocks_.others().begin + j;
    T* costs = costs_.data() + j * own.size;
    if (is_query) std::fill_n(biases.begin(), own.size, bias_of(other));
    run_with<add_biases<T>>(instructions_, distances_.data() + j * own.size, biases.data(),
                            own.size, costs);
    if (search.query_labels.groups) {
      run_with<exclude_groups<T>>(instructions_, groups.data(), group_of(!is_query, other),
                                  search.same_group, own.size, costs);
    }
    if (search.exclude_self && own_offset == other_offset && j < own.size) costs[j] = kInfinity<T>;
  }
}

template <class T>
void SoftBlocks<T>::sum(int64_t task, SoftSum<T>* sums) {
  sums += task % splits_ * softmin_.search.query.rows;
  for_each_block(task, [&] {
    run_with<add_costs<T>>(instructions_, costs_.data(), blocks_.others().size, blocks_.own().size,
                           softmin_.temperature.rate(), sums + blocks_.own().begin);
  });
}

template <class T>
void SoftBlocks<T>::add_gradient(int64_t task, const SoftminGradient<T>& work) {
  const TypedRows<T>& rows = softmin_.rows(side_);
  for_each_block(task, [&] {
    const Span own = blocks_.own();
    OfOwnRows<T> bases;
    OfOwnRows<T> scales;
    OfOwnRows<T> sums = {};
    for (int64_t i = 0; side_ == Side::Query && i < own.size; ++i) {
      const SoftWeights<T> weights = work.weights(own.begin + i);
      bases[i] = weights.base;
      scales[i] = weights.scale;
    }
    for (int64_t j = 0; j < blocks_.others().size; ++j) {
      if (side_ == Side::Corpus) {
        const SoftWeights<T> weights = work.weights(blocks_.others().begin + j);
        std::fill_n(bases.begin(), own.size, weights.base);
        std::fill_n(scales.begin(), own.size, weights.scale);
      }
      run_with<weigh_costs<T>>(instructions_, bases.data(), scales.data(),
                               softmin_.temperature.rate(), own.size, costs_.data() + j * own.size,
                               sums.data());
    }
    const int64_t first = task % splits_ * rows.rows + own.begin;
    for (int64_t i = 0; work.of_biases && i < own.size; ++i) work.of_biases[first + i] += sums[i];
    if (!work.of_rows) return;
    blocks_.add_gradient({distances_.data(), costs_.data(), own.size, false, true},
                         work.of_rows + first * rows.width);
  });
}

template class SoftBlocks<float>;
template class SoftBlocks<double>;

}  // namespace torch_knn::cpu
