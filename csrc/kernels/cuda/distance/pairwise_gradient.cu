// A block holds some columns of some of one side's rows, and walks the other side's rows. Nothing
// is added atomically, so the result repeats.

#include "kernels/cuda/core/vec4.cuh"
#include "kernels/cuda/core/warp.cuh"
#include "kernels/cuda/distance/pairwise.h"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kOthers = 16;  // In a step.
constexpr int kMaxNarrowWidth = 16;

// A thread holds one Vec4 of each of its rows.
template <int kOwnRowsValue, int kVecsValue>
struct Shape {
  static constexpr int kOwnRows = kOwnRowsValue;
  static constexpr int kVecs = kVecsValue;
  static constexpr int kRows = kThreads / kVecs * kOwnRows;
  static constexpr int kColumns = kVecs * kVecSize;
};

using Wide = Shape<8, 16>;
using Narrow = Shape<1, 1>;

// Of the unit vector, under cosine.
template <class T>
__device__ Vec4<T> load_raw(const TypedRows<T>& view, int64_t row, int64_t column) {
  if (column >= view.width) return {};
  Vec4<T> vec = load_vec4(view[row], column, view.width, is_aligned(view));
  if (!view.inverse_norms) return vec;
#pragma unroll
  for (T& value : vec.values) value *= view.inverse_norms[row];
  return vec;
}

// Pairs that do not act have weight 0, so what it multiplies must be finite.
template <Term kTerm, class T>
__device__ Vec4<T> tamed(Vec4<T> vec) {
  constexpr T kBound = kTerm == Term::UnitDifference ? 2 : kLargest<T> / 2;
#pragma unroll
  for (T& value : vec.values) value = fmax(fmin(value, kBound), -kBound);
  return vec;
}

template <Term kTerm, class S, class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == sizeof(float) ? 2 : 1)
    gather_pairwise_gradient(const __grid_constant__ PairwiseGradient<T> task) {
  constexpr bool kUsesDistance =
      kTerm == Term::UnitDifference || kTerm == Term::Largest || kTerm == Term::Power;
  // The spare places spread transposing stores over the banks.
  constexpr int kStride = S::kRows + (S::kOwnRows == 1 ? 1 : kVecSize);
  constexpr int kStep = sizeof(T) * S::kRows > 512 ? kOthers / 2 : kOthers;
  __shared__ __align__(16) T weights[kStep][kStride];
  __shared__ __align__(16) T distances[kUsesDistance ? kStep : 1][kStride];
  __shared__ Vec4<T> others[kStep][S::kVecs];

  const Pairs<T>& pairs = task.work.pairs;
  const bool is_query = task.side == Side::Query;
  const TypedRows<T>& own_rows = is_query ? pairs.query : pairs.corpus;
  const TypedRows<T>& other_rows = is_query ? pairs.corpus : pairs.query;
  const int64_t own_size = is_query ? pairs.items.output.max_size : pairs.k;
  const int64_t other_size = is_query ? pairs.k : pairs.items.output.max_size;
  const int64_t column_blocks = ceil_div(own_rows.width, S::kColumns);
  const int64_t row_blocks = ceil_div(own_size, S::kRows);
  const int64_t items_per_part = pairs.items.output.count / task.parts;
  const int64_t steps_per_item = ceil_div(other_size, kStep);
  const int64_t steps = items_per_part * steps_per_item;
  const int64_t split_steps = ceil_div(steps, task.splits);
  const int first_own = threadIdx.x / S::kVecs * S::kOwnRows;
  const int vec = threadIdx.x % S::kVecs;

  for (int64_t block = blockIdx.x; block < task.parts * row_blocks * column_blocks;
       block += gridDim.x) {
    const int64_t first_column = block % column_blocks * S::kColumns;
    const int64_t first_row = block / column_blocks % row_blocks * S::kRows;
    const int64_t part = block / column_blocks / row_blocks;
    const int64_t column = first_column + vec * kVecSize;
    Vec4<T> own[S::kOwnRows];
    Vec4<T> sums[S::kOwnRows] = {};
#pragma unroll
    for (int r = 0; r < S::kOwnRows; ++r) {
      own[r] = tamed<kTerm>(load_raw(
          own_rows, part * own_size + min(first_row + first_own + r, own_size - 1), column));
    }

    // A step's share of the pairs and of the other rows, read while the step before is summed.
    constexpr int kLoads = kStep * S::kRows / kThreads;
    PairGrad<T> pair_grads[kLoads];
    Vec4<T> next_other;
    const int own_count = min(own_size - first_row, int64_t{S::kRows});
    // Neighbouring threads read along a row of the matrix.
    const auto row_of = [&](int load) {
      const int i = load * kThreads + threadIdx.x;
      return is_query ? i / kStep : i % S::kRows;
    };
    const auto other_of = [&](int load) {
      const int i = load * kThreads + threadIdx.x;
      return is_query ? i % kStep : i / S::kRows;
    };
    const int64_t first_step = blockIdx.y * split_steps;
    const int64_t end_step = min(steps, first_step + split_steps);
    int64_t turn = first_step / steps_per_item;
    int64_t first_other = first_step % steps_per_item * kStep;
    const auto fetch = [&] {
      const int64_t number =
          task.items_by_part ? task.items_by_part[part * items_per_part + turn] : part;
      const int64_t* other_parts = is_query ? pairs.items.corpus_parts : pairs.items.query_parts;
      const int64_t other_begin =
          (other_parts ? other_parts[number] : number) * other_size + first_other;
      const int other_count = min(other_size - first_other, int64_t{kStep});
      const int64_t corner =
          (number * pairs.items.output.max_size + (is_query ? first_row : first_other)) * pairs.k +
          (is_query ? first_other : first_row);
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        const int row = row_of(load);
        const int other = other_of(load);
        const bool exists = row < own_count && other < other_count;
        const int64_t pair = corner + (is_query ? row : other) * pairs.k + (is_query ? other : row);
        pair_grads[load] = {exists ? task.work.upstream[pair * task.work.upstream_stride] : 0,
                            exists ? task.work.distances[pair] : kNaN<T>, 1, 1};
        if (kTerm == Term::UnitDifference && exists) {
          pair_grads[load].own_inverse_norm =
              own_rows.inverse_norms[part * own_size + first_row + row];
          pair_grads[load].other_inverse_norm = other_rows.inverse_norms[other_begin + other];
        }
      }
      next_other = load_raw(
          other_rows, other_begin + min(int(threadIdx.x) / S::kVecs, other_count - 1), column);
      first_other += kStep;
      if (first_other >= other_size) {
        first_other = 0;
        ++turn;
      }
    };

    if (first_step < end_step) fetch();
    for (int64_t step = first_step; step < end_step; ++step) {
      __syncthreads();
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        const bool acts = pair_grads[load].acts(pairs.metric);
        weights[other_of(load)][row_of(load)] =
            acts ? pair_grads[load].template weight<kTerm>(pairs.metric) : 0;
        if constexpr (kUsesDistance) {
          distances[other_of(load)][row_of(load)] = acts ? pair_grads[load].distance : 1;
        }
      }
      if (threadIdx.x < kStep * S::kVecs) {
        others[threadIdx.x / S::kVecs][vec] = tamed<kTerm>(next_other);
      }
      __syncthreads();
      if (step + 1 < end_step) fetch();

#pragma unroll 4
      for (int other = 0; other < kStep; ++other) {
        const Vec4<T> x = others[other][vec];
#pragma unroll
        for (int r = 0; r < S::kOwnRows; ++r) {
          const T weight = weights[other][first_own + r];
          const PairGrad<T> pair_grad = {
              1, kUsesDistance ? distances[kUsesDistance ? other : 0][first_own + r] : 1, 1, 1};
#pragma unroll
          for (int i = 0; i < kVecSize; ++i) {
            sums[r].values[i] = fma(
                weight,
                pair_grad.template direction<kTerm>(pairs.metric, own[r].values[i], x.values[i]),
                sums[r].values[i]);
          }
        }
      }
    }

#pragma unroll
    for (int r = 0; r < S::kOwnRows; ++r) {
      if (first_row + first_own + r >= own_size || column >= own_rows.width) break;
      const int64_t row = blockIdx.y * own_rows.rows + part * own_size + first_row + first_own + r;
      store_vec4(task.gradients + row * own_rows.width + column, sums[r], own_rows.width - column,
                 own_rows.width % kVecSize == 0);
    }
  }
}

}  // namespace

int64_t gradient_blocks(int64_t parts, int64_t part_size, int64_t width) {
  const bool is_narrow = width <= kMaxNarrowWidth;
  return parts * ceil_div(part_size, is_narrow ? Narrow::kRows : Wide::kRows) *
         ceil_div(width, is_narrow ? Narrow::kColumns : Wide::kColumns);
}

template <class T>
void launch_pairwise_gradient(const PairwiseGradient<T>& gradient, Device device) {
  const Pairs<T>& pairs = gradient.work.pairs;
  const TypedRows<T>& own = pairs.side(gradient.side);
  const dim3 grid(
      blocks_for(gradient_blocks(gradient.parts, own.rows / gradient.parts, own.width), 1),
      gradient.splits);
  visit_gradient_term(pairs.metric, [&](auto term) {
    const auto kernel = own.width <= kMaxNarrowWidth
                            ? gather_pairwise_gradient<term.value, Narrow, T>
                            : gather_pairwise_gradient<term.value, Wide, T>;
    kernel<<<grid, kThreads, 0, device.stream>>>(gradient);
  });
}

TORCH_KNN_INSTANTIATE(launch_pairwise_gradient);

}  // namespace torch_knn::cuda
