#pragma once

// The last step of a window's gradient. A warp takes a row: it adds up the sums from the tensor
// cores, and then the near pairs by differences.

#include "kernels/cuda/distance/warp_gradient.cuh"
#include "kernels/cuda/distance/window.cuh"

namespace torch_knn::cuda {

// Returns the sum of the row's weights.
template <Term kTerm>
__device__ __forceinline__ float add_far_pairs(const Window& window, Side side, int64_t item,
                                               int64_t row, TypedRow<float> values,
                                               float* gradient) {
  const WindowSide& own = window.own(side);
  const int splits = window.splits(side);
  const int64_t first = item * splits * own.taken.size + row;
  const int width = window.width();
  // Each of these loads would otherwise wait for the one before.
  if (const int column = lane_id() * kVecSize; gradient && column < width) {
    for (int split = 0; split < min(splits, 8); ++split) {
      ptx::prefetch_l1(own.sums + (first + split * own.taken.size) * window.padded_width() +
                       column);
    }
    ptx::prefetch_l1(gradient + column);
    ptx::prefetch_l1(static_cast<const char*>(values.data) + column * own.source.value_bytes);
    ptx::prefetch_l1(own.rows + own.slot_of(item, row));
  }
  float weight = 0;
  for (int split = lane_id(); split < splits; split += kWarp) {
    weight += own.weight_sums[first + split * own.taken.size];
  }
  weight = sum_lanes<kWarp>(weight);
  if (!gradient || isnan(own.rows[own.slot_of(item, row)].square)) return weight;

  // The sum of weight * (own row - other row), or of -weight * other row.
  const auto pull_at = [&](int column, Vec4<float>& unit) {
    Vec4<float> pull = {};
    if constexpr (kTerm != Term::Product) {
      unit = load_vec4(values, column, width, is_aligned(own.source));
      const Vec4<float> centre = load_vec4(window.centre(item), column, width, true);
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) {
        unit.values[i] *= values.inverse_norm;
        pull.values[i] = weight * (unit.values[i] - centre.values[i]);
      }
    }
#pragma unroll 4
    for (int split = 0; split < splits; ++split) {
      const Vec4<float> sum = load_vec4(
          own.sums + (first + split * own.taken.size) * window.padded_width(), column, width, true);
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) pull.values[i] -= sum.values[i];
    }
    return pull;
  };
  Vec4<float> unit = {};
  // Under cosine, only the part across the row counts.
  float along = 0;
  if constexpr (kTerm == Term::UnitDifference) {
    for (int column = lane_id() * kVecSize; column < width; column += kWarp * kVecSize) {
      const Vec4<float> pull = pull_at(column, unit);
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) along = fmaf(pull.values[i], unit.values[i], along);
    }
    along = sum_lanes<kWarp>(along);
  }
  const float factor = window.metric == Metric::SqEuclidean ? 2 : values.inverse_norm;
  for (int column = lane_id() * kVecSize; column < width; column += kWarp * kVecSize) {
    Vec4<float> pull = pull_at(column, unit);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      pull.values[i] = factor * fmaf(-along, unit.values[i], pull.values[i]);
    }
    add_to_row(gradient, column, width, pull);
  }
  return weight;
}

// The whole warp calls near_pairs.grad<kTerm>(side, item, offset, other offset or -1).
template <Term kTerm, class NearPairs>
__global__ void __launch_bounds__(kWindowThreads, 1)
    finish_gradients(const __grid_constant__ Window window, WindowGradients gradients,
                     const __grid_constant__ NearPairs near_pairs, Side first_side) {
  const Side side = blockIdx.y == 0 ? first_side : Side::Corpus;
  const WindowSide& own = window.own(side);
  const WindowSide& other = window.other(side);
  if (warp_in_grid() >= window.items.size * own.taken.size) return;
  const int item = int(warp_in_grid()) / int(own.taken.size);
  const int row = warp_in_grid() - item * own.taken.size;
  const int64_t number = window.items.begin + item;
  const int64_t offset = own.offset_of(row);
  const int64_t source_row = own.first_row(number) + offset;
  float* gradient = side == Side::Query ? gradients.of_queries : gradients.of_corpus;
  if (gradient) gradient += source_row * window.width();
  const bool exists = offset < own.part_size;
  prefetch_near(window, side, item, row);
  const float far_weight =
      exists ? add_far_pairs<kTerm>(window, side, item, row, own.source[source_row], gradient) : 0;
  float near_weight = 0;
  for_each_near(window, side, item, row, [&](int64_t near) {
    const PairGrad<float> grads[1] = {near_pairs.template grad<kTerm>(side, number, offset, near)};
    near_weight += grads[0].upstream;
    if (!gradient) return;
    add_pair_grads<kTerm>(window.metric, own.source, source_row, 1, other.source,
                          other.first_row(number) + max(near, int64_t{0}), grads, gradient);
  });
  if (!exists || side == Side::Query || !gradients.of_biases) return;
  near_weight = sum_lanes<kWarp>(near_weight);
  if (lane_id() == 0) gradients.of_biases[source_row] += far_weight + near_weight;
}

template <class NearPairs>
void launch_finish_gradients(const Window& window, WindowGradients gradients,
                             const NearPairs& near_pairs, Device device) {
  const auto launch = [&](Side side, unsigned sides) {
    const int64_t rows =
        std::max(window.own(side).taken.size, window.corpus.taken.size * (sides - 1));
    const dim3 grid(blocks_for(window.items.size * rows * kWarp, kWindowThreads), sides);
    visit_product_term(window.metric, [&](auto term) {
      finish_gradients<term.value>
          <<<grid, kWindowThreads, 0, device.stream>>>(window, gradients, near_pairs, side);
    });
  };
  // One tensor in both roles has one gradient, to which the sides must add in turn.
  if (window.query.near && window.corpus.near && gradients.of_queries != gradients.of_corpus) {
    return launch(Side::Query, 2);
  }
  if (window.query.near) launch(Side::Query, 1);
  if (window.corpus.near) launch(Side::Corpus, 1);
}

}  // namespace torch_knn::cuda
