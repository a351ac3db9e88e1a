#include "kernels/cpu/distance/pair_blocks.h"

#include <algorithm>
#include <utility>

#include "kernels/common/distance/centres.h"
#include "kernels/cpu/distance/block_tile.h"
#include "kernels/cpu/distance/pair_gradient.h"

namespace torch_knn::cpu {
namespace {

constexpr int64_t kMostDifferenceWidth = 16;
// Once this share of a block's pairs cancel, all of it by differences is quicker than those singly.
constexpr int64_t kMostRedoneShare = 12;

// Summing in runs keeps the error near twice the root of the width, in last places.
int64_t steps_per_sum(int64_t width) {
  return std::max<int64_t>(128, static_cast<int64_t>(std::sqrt(width)));
}

// A product's error as a share of the two squares, over the error that is allowed. float64 keeps as
// many of its digits as float32 does of its own.
double least_share(int64_t width) {
  const int64_t steps = std::min(width, steps_per_sum(width));
  const int64_t roundings = steps + width / steps + 8;
  return static_cast<double>(roundings) * 0x1p-24 / kPairwiseError;
}

template <class T>
void grow(std::pmr::vector<T>& values, int64_t size) {
  if (std::ssize(values) < size) values.resize(size);
}

// Returns the square, or NaN.
template <bool kIsCentred, class T>
TORCH_KNN_INLINE T pack_row(Row<T> row, const T* centre, int64_t width, T* __restrict packed) {
  double square = 0;
  for (int64_t first = 0; first < width; first += kSumBlock) {
    const int64_t end = std::min(width, first + kSumBlock);
    T block = 0;
#pragma omp simd reduction(+ : block) simdlen(32)
    for (int64_t i = first; i < end; ++i) {
      packed[i] = row.values[i] * row.inverse_norm - (kIsCentred ? centre[i] : 0);
      block += packed[i] * packed[i];
    }
    square += block;
  }
  if (can_multiply(square) && row.inverse_norm != 0) return static_cast<T>(square);
  std::fill_n(packed, width, 0);
  return kNaN<T>;
}

// Turns one row of sums into distances, with NaN where too few digits are left, and counts those.
template <class T>
TORCH_KNN_INLINE int finish_row(Metric metric, bool by_differences, T share, T square,
                                const T* squares, const T* sums, int64_t count,
                                T* __restrict distances) {
  const bool is_product = metric == Metric::InnerProduct;
  const T of_sum = by_differences ? 1 : is_product ? -1 : -2;
  const T of_total = by_differences || is_product ? 0 : 1;
  const T least = is_product ? -kInfinity<T> : 0;
  const T factor = metric == Metric::Cosine ? 0.5 : 1;
  const T most = metric == Metric::Cosine ? 2 : kInfinity<T>;
  int failed = 0;
  for (int64_t i = 0; i < count; ++i) {
    const T total = square + squares[i];
    const T value = of_total * total + of_sum * sums[i];
    const bool is_kept = value >= least + of_total * share * total;
    failed += is_kept ? 0 : 1;
    distances[i] = is_kept ? std::min(factor * value, most) : kNaN<T>;
  }
  if (metric == Metric::Euclidean) {
    for (int64_t i = 0; i < count; ++i) distances[i] = std::sqrt(distances[i]);
  }
  return failed;
}

// Gives one row of pairs their weights, with NaN for those that are near, and counts those.
template <class T>
TORCH_KNN_INLINE int weigh_row(Metric metric, T square, const T* squares, const T* distances,
                               int64_t count, T* __restrict weights) {
  const bool divides = metric == Metric::Euclidean;
  const T scale = metric == Metric::Cosine ? 2 : 1;
  const T least = metric == Metric::InnerProduct ? -kInfinity<T> : 0;
  int near = 0;
  for (int64_t i = 0; i < count; ++i) {
    const T distance = distances[i];
    const T divisor = divides ? distance : 1;
    const T weight = weights[i] / divisor;
    // NOLINTNEXTLINE(bugprone-signed-bitwise): branches would keep this out of vectors.
    const bool acts = (weights[i] != 0) & (std::abs(distance) < kInfinity<T>)&(divisor != 0);
    const bool is_far = (scale * distance * divisor >= least + kNearShare * (square + squares[i])) &
                        (std::abs(weight) < kMostWeight);
    const T kept = is_far ? weight : kNaN<T>;
    near += acts & !is_far;
    weights[i] = acts ? kept : 0;
  }
  return near;
}

template <class T>
TORCH_KNN_INLINE void sum_weights(const T* weights, int64_t count, bool own_is_minor, T* sums) {
  if (own_is_minor) {
    for (int64_t i = 0; i < count; ++i) sums[i] += weights[i];
    return;
  }
  T sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) sum += weights[i];
  *sums = sum;
}

// `sums` are those of weight * other row.
template <class T>
TORCH_KNN_INLINE void add_far_pairs(Metric metric, Row<T> row, const T* centred, T weight,
                                    const T* sums, int64_t width, T* __restrict gradient) {
  if (metric == Metric::InnerProduct) weight = 0;
  const auto pull = [&](int64_t i) { return weight * centred[i] - sums[i]; };
  const T factor = metric == Metric::SqEuclidean ? 2 : row.inverse_norm;
  if (metric != Metric::Cosine) {
    for (int64_t i = 0; i < width; ++i) gradient[i] += factor * pull(i);
    return;
  }
  // Only the part across the row counts.
  const auto unit = [&](int64_t i) { return row.values[i] * row.inverse_norm; };
  T along = 0;
#pragma omp simd reduction(+ : along)
  for (int64_t i = 0; i < width; ++i) along += pull(i) * unit(i);
  for (int64_t i = 0; i < width; ++i) gradient[i] += factor * (pull(i) - along * unit(i));
}

}  // namespace

int64_t block_side(int64_t width) {
  constexpr int64_t kMostValues = 1 << 20;
  return std::clamp(kMostValues / std::max<int64_t>(width, 1) / kStripColumns * kStripColumns,
                    kStripColumns, kMostBlockSide);
}

template <class T>
PairBlocks<T>::PairBlocks(const Pairs<T>& pairs, Side own_side, InstructionSet instructions,
                          std::pmr::memory_resource* memory)
    : metric_(pairs.metric),
      width_(pairs.query.width),
      // The spare values spread rows over the cache's sets.
      row_stride_(round_up(width_, kStripColumns) + 16),
      instructions_(instructions),
      measure_(metric_, width_, instructions),
      own_{pairs.side(own_side),
           {pairs.side(own_side), instructions},
           Packed(memory),
           Packed(memory)},
      others_{pairs.side(opposite(own_side)),
              {pairs.side(opposite(own_side)), instructions},
              Packed(memory),
              Packed(memory)},
      tile_(memory),
      sums_(memory),
      weight_sums_(memory) {}

template <class T>
void PairBlocks<T>::hold(Span own, const T* centre) {
  own_.span = own;
  centre_ = centre;
  for (Packed* form : {&own_.centred, &own_.plain}) form->has_values = form->has_strips = false;
}

template <class T>
void PairBlocks<T>::meet(Span others) {
  others_.span = others;
  others_.centred.has_values = others_.plain.has_values = false;
}

template <class T>
auto PairBlocks<T>::packed(Block& block, bool is_centred, bool as_strips) -> const Packed& {
  Packed& form = is_centred ? block.centred : block.plain;
  const int64_t size = block.span.size;
  if (!std::exchange(form.has_values, true)) {
    grow(form.values, round_up(size, kBlockRows) * row_stride_);
    grow(form.squares, size);
    for (int64_t i = 0; i < size; ++i) {
      visit_either(is_centred && centre_, [&](auto centred) {
        form.squares[i] = run_with<pack_row<centred.value, T>>(
            instructions_, block.reader[block.span.begin + i], centre_, width_,
            form.values.data() + i * row_stride_);
      });
    }
  }
  if (as_strips && !std::exchange(form.has_strips, true)) {
    grow(form.strips, round_up(size, kStripColumns) * width_);
    for (int64_t first = 0; first < size; first += kStripColumns) {
      const int64_t count = std::min(kStripColumns, size - first);
      const T* source = form.values.data() + first * row_stride_;
      T* strip = form.strips.data() + first * width_;
      for (int64_t column = 0; column < width_; ++column, strip += kStripColumns) {
        for (int64_t i = 0; i < count; ++i) strip[i] = source[i * row_stride_ + column];
      }
    }
  }
  return form;
}

template <class T>
int64_t PairBlocks<T>::measure_block(bool by_differences, T* distances, int64_t stride) {
  const Packed& own = packed(own_, !by_differences, true);
  const Packed& others = packed(others_, !by_differences, false);
  const int64_t columns = round_up(own_.span.size, kStripColumns);
  grow(tile_, round_up(others_.span.size, kBlockRows) * columns);
  sum_block_terms<T>({others.values.data(), row_stride_, 1, own.strips.data(),
                      kStripColumns * width_, kStripColumns, tile_.data(), columns,
                      others_.span.size, own_.span.size, width_, steps_per_sum(width_)},
                     by_differences, instructions_);
  const auto share = static_cast<T>(least_share(width_));
  int64_t failed = 0;
  for (int64_t i = 0; i < others_.span.size; ++i) {
    failed += run_with<finish_row<T>>(
        instructions_, metric_, by_differences, share, others.squares[i], own.squares.data(),
        tile_.data() + i * columns, own_.span.size, distances + i * stride);
  }
  return failed;
}

template <class T>
void PairBlocks<T>::measure(T* distances, int64_t stride) {
  const Span own = own_.span;
  const Span others = others_.span;
  int64_t failed = own.size * others.size;
  if (width_ == 0) {
    for (int64_t i = 0; i < others.size; ++i) {
      std::fill_n(distances + i * stride, own.size, kNaN<T>);
    }
  } else {
    const bool can_differ = metric_ != Metric::InnerProduct;
    if (!can_differ || (width_ > kMostDifferenceWidth && least_share(width_) < 0.5)) {
      failed = measure_block(false, distances, stride);
    }
    if (can_differ && failed * kMostRedoneShare > own.size * others.size) {
      failed = measure_block(true, distances, stride);
    }
  }
  for (int64_t i = 0; failed > 0 && i < others.size; ++i, distances += stride) {
    for (int64_t j = 0; j < own.size; ++j) {
      if (!std::isnan(distances[j])) continue;
      distances[j] = measure_(own_.reader[own.begin + j], others_.reader[others.begin + i]);
      --failed;
    }
  }
}

template <class T>
void PairBlocks<T>::add_near_pair(int64_t own, int64_t other, T upstream, T distance, T* gradient) {
  const Row<T> row = own_.reader[own_.span.begin + own];
  const Row<T> theirs = others_.reader[others_.span.begin + other];
  const PairGrad<T> grad = {upstream, distance, row.inverse_norm, theirs.inverse_norm};
  visit_product_term(metric_, [&](auto term) {
    run_with<add_pair_grad<term.value, T>>(instructions_, gradient + own * width_, grad, metric_,
                                           row.values, theirs.values, width_);
  });
}

template <class T>
void PairBlocks<T>::add_gradient(const BlockUpstream<T>& given, T* gradient) {
  const Packed& own = packed(own_, true, false);
  const Packed& others = packed(others_, true, false);
  const bool own_is_minor = given.own_is_minor;
  const int64_t own_size = own_.span.size;
  const int64_t major = own_is_minor ? others_.span.size : own_size;
  const int64_t minor = own_is_minor ? own_size : others_.span.size;
  const int64_t stride = round_up(minor + kBlockRows, 16);
  grow(tile_, round_up(major, kBlockRows) * stride);
  weight_sums_.assign(own_size, 0);
  for (int64_t i = 0; i < major; ++i) {
    T* weights = tile_.data() + i * stride;
    const T* distances = given.distances + i * given.stride;
    const T* upstream = given.is_uniform ? given.upstream : given.upstream + i * given.stride;
    given.is_uniform ? std::fill_n(weights, minor, *upstream)
                     : std::copy_n(upstream, minor, weights);
    int near = run_with<weigh_row<T>>(
        instructions_, metric_, (own_is_minor ? others : own).squares[i],
        (own_is_minor ? own : others).squares.data(), distances, minor, weights);
    for (int64_t j = 0; near > 0; ++j) {
      if (!std::isnan(weights[j])) continue;
      add_near_pair(own_is_minor ? j : i, own_is_minor ? i : j, upstream[given.is_uniform ? 0 : j],
                    distances[j], gradient);
      weights[j] = 0;
      --near;
    }
    run_with<sum_weights<T>>(instructions_, weights, minor, own_is_minor,
                             weight_sums_.data() + (own_is_minor ? 0 : i));
  }

  grow(sums_, round_up(own_size, kBlockRows) * row_stride_);
  sum_block_terms<T>({tile_.data(), own_is_minor ? 1 : stride, own_is_minor ? stride : 1,
                      others.values.data(), kStripColumns, row_stride_, sums_.data(), row_stride_,
                      own_size, width_, others_.span.size, others_.span.size},
                     false, instructions_);
  for (int64_t i = 0; i < own_size; ++i) {
    if (std::isnan(own.squares[i])) continue;
    run_with<add_far_pairs<T>>(instructions_, metric_, own_.reader[own_.span.begin + i],
                               own.values.data() + i * row_stride_, weight_sums_[i],
                               sums_.data() + i * row_stride_, width_, gradient + i * width_);
  }
}

template class PairBlocks<float>;
template class PairBlocks<double>;

}  // namespace torch_knn::cpu
