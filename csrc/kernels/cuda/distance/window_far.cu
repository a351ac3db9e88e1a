// Turns a window's sums from the tensor cores into gradients. A warp takes a row.

#include "kernels/cuda/distance/warp_gradient.cuh"
#include "kernels/cuda/distance/window.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = 256;

template <Term kTerm, Side kSide>
__device__ __forceinline__ void add_far_pairs(const Window& window, WindowGradients gradients) {
  const WindowSide& own = window.own(kSide);
  const int rows = own.taken.size;
  const int item = int(warp_in_grid()) / rows;
  const int row = int(warp_in_grid()) - item * rows;
  if (item >= window.items.size || own.offset_of(row) >= own.part_size) return;
  const int64_t source_row = own.first_row(window.items.begin + item) + own.offset_of(row);
  const int splits = window.splits(kSide);
  const int first = item * splits * rows + row;
  const int width = window.width();
  const bool is_usable = !isnan(own.rows[own.slot_of(item, row)].square);
  const TypedRow<float> values = own.source[source_row];
  float weight = 0;
#pragma unroll 4
  for (int split = 0; split < splits; ++split) weight += own.weight_sums[first + split * rows];
  if (kSide == Side::Corpus && gradients.of_biases && lane_id() == 0) {
    gradients.of_biases[source_row] += weight;
  }
  if (!gradients.of(kSide)) return;

  // The sum of weight * (own row - other row), or of -weight * other row.
  const auto pull_at = [&](int column, Vec4<float>& unit) {
    Vec4<float> pull = {};
    if constexpr (kTerm != Term::Product)
      unit = load_vec4(values, column, width, is_aligned(own.source));
#pragma unroll 4
    for (int split = 0; split < splits; ++split) {
      const Vec4<float> sum =
          load_vec4(own.sums + (first + split * rows) * window.padded_width(), column, width, true);
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) pull.values[i] -= sum.values[i];
    }
    if constexpr (kTerm != Term::Product) {
      const Vec4<float> centre = load_vec4(window.centre(item), column, width, true);
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) {
        unit.values[i] *= values.inverse_norm;
        pull.values[i] = fmaf(weight, unit.values[i] - centre.values[i], pull.values[i]);
      }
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
      pull.values[i] = is_usable ? factor * fmaf(-along, unit.values[i], pull.values[i]) : 0;
    }
    add_to_row(gradients.of(kSide) + source_row * width, column, width, pull);
  }
}

template <Term kTerm>
__global__ void __launch_bounds__(kThreads, 5)
    add_far_gradients(const __grid_constant__ Window window, WindowGradients gradients,
                      Side first_side) {
  if (first_side == Side::Query && blockIdx.y == 0) {
    add_far_pairs<kTerm, Side::Query>(window, gradients);
  } else {
    add_far_pairs<kTerm, Side::Corpus>(window, gradients);
  }
}

}  // namespace

void launch_far_gradients(const Window& window, WindowGradients gradients, Device device) {
  for_each_launch(window, gradients, [&](Side side, unsigned sides, int64_t rows) {
    const dim3 grid(blocks_for(rows * kWarp, kThreads), sides);
    visit_product_term(window.metric, [&](auto term) {
      add_far_gradients<term.value><<<grid, kThreads, 0, device.stream>>>(window, gradients, side);
    });
  });
}

}  // namespace torch_knn::cuda
