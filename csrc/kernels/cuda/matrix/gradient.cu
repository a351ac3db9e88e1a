// A block holds some columns of some of one side's rows, and walks the other side's rows. Nothing
// is added atomically, so the result repeats.

#include "kernels/cuda/matrix/matrix.h"
#include "kernels/cuda/piece.cuh"
#include "kernels/cuda/warp.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kOthers = 16;  // In a step.
constexpr int kMaxNarrowWidth = 16;

// A thread holds one piece of each of its rows.
template <int kOwnRowsValue, int kPiecesValue>
struct Shape {
  static constexpr int kOwnRows = kOwnRowsValue;
  static constexpr int kPieces = kPiecesValue;
  static constexpr int kRows = kThreads / kPieces * kOwnRows;
  static constexpr int kColumns = kPieces * kPiece;
};

using Wide = Shape<4, 16>;
using Narrow = Shape<1, 1>;

// Pairs that do not act have weight 0, so what it multiplies must be finite. Unit vectors for
// cosine.
template <Term kTerm, class T>
__device__ Piece<T> load_tamed(const Matrix<T>& matrix, int64_t row, int64_t column) {
  if (column >= matrix.width) return {};
  Piece<T> piece = load_piece(matrix[row].values, column, matrix.width, is_aligned(matrix));
#pragma unroll
  for (T& value : piece.values) {
    if constexpr (kTerm == Term::UnitDifference) value *= matrix[row].inverse_norm;
    value = fmax(fmin(value, kLargest<T> / 2), -kLargest<T> / 2);
    if (kTerm == Term::UnitDifference && abs(value) > 2) value = 0;
  }
  return piece;
}

template <Term kTerm, class S, class T>
__global__ void __launch_bounds__(kThreads)
    gather_matrix_gradient(const __grid_constant__ MatrixGradient<T> task) {
  constexpr bool kUsesDistance =
      kTerm == Term::UnitDifference || kTerm == Term::Largest || kTerm == Term::Power;
  // Narrow rows are read one at a time, and wide ones as a piece.
  constexpr int kStride = S::kRows + S::kOwnRows;
  constexpr int kStep = sizeof(T) * S::kRows > 1024 ? kOthers / 2 : kOthers;
  __shared__ __align__(16) T weights[kStep][kStride];
  __shared__ __align__(16) T distances[kUsesDistance ? kStep : 1][kStride];
  __shared__ Piece<T> others[kStep][S::kPieces];

  const Pairs<T>& pairs = task.work.pairs;
  const bool is_query = task.side == Side::Query;
  const Matrix<T>& own_matrix = is_query ? pairs.query : pairs.corpus;
  const Matrix<T>& other_matrix = is_query ? pairs.corpus : pairs.query;
  const int64_t own_size = is_query ? pairs.items.output.max_size : pairs.k;
  const int64_t other_size = is_query ? pairs.k : pairs.items.output.max_size;
  const int64_t column_blocks = ceil_div(own_matrix.width, S::kColumns);
  const int64_t row_blocks = ceil_div(own_size, S::kRows);
  const int64_t items_per_part = pairs.items.output.count / task.parts;
  const int64_t steps_per_item = ceil_div(other_size, kStep);
  const int64_t steps = items_per_part * steps_per_item;
  const int64_t split_steps = ceil_div(steps, task.splits);
  const int first_own = threadIdx.x / S::kPieces * S::kOwnRows;
  const int piece = threadIdx.x % S::kPieces;

  for (int64_t block = blockIdx.x; block < task.parts * row_blocks * column_blocks;
       block += gridDim.x) {
    const int64_t first_column = block % column_blocks * S::kColumns;
    const int64_t first_row = block / column_blocks % row_blocks * S::kRows;
    const int64_t part = block / column_blocks / row_blocks;
    const int64_t column = first_column + piece * kPiece;
    Piece<T> own[S::kOwnRows];
    Piece<T> sums[S::kOwnRows] = {};
#pragma unroll
    for (int r = 0; r < S::kOwnRows; ++r) {
      own[r] = load_tamed<kTerm>(
          own_matrix, part * own_size + min(first_row + first_own + r, own_size - 1), column);
    }

    int64_t step = blockIdx.y * split_steps;
    int64_t turn = step / steps_per_item;
    int64_t first_other = step % steps_per_item * kStep;
    for (; step < min(steps, (blockIdx.y + 1) * split_steps); ++step, first_other += kStep) {
      if (first_other >= other_size) {
        first_other = 0;
        ++turn;
      }
      const Item item =
          pairs.items[task.items_by_part ? task.items_by_part[part * items_per_part + turn] : part];
      __syncthreads();
#pragma unroll 4
      for (int i = threadIdx.x; i < kStep * S::kRows; i += kThreads) {
        // Neighbouring threads read along a row of the matrix.
        const int row = is_query ? i / kStep : i % S::kRows;
        const int other = is_query ? i % kStep : i / S::kRows;
        Pull<T> pull = {0, kNaN<T>, 1, 1};
        if (first_row + row < own_size && first_other + other < other_size) {
          const int64_t query = is_query ? first_row + row : first_other + other;
          const int64_t index = is_query ? first_other + other : first_row + row;
          pull = task.work.pull((item.output.begin + query) * pairs.k + index,
                                {item.query_begin + query, item.corpus.begin + index});
          if (!is_query) pull = pull.swapped();
        }
        const bool acts = pull.acts(pairs.metric);
        weights[other][row] = acts ? pull.template weight<kTerm>(pairs.metric) : 0;
        if constexpr (kUsesDistance) distances[other][row] = acts ? pull.distance : 1;
      }
      if (threadIdx.x < kStep * S::kPieces) {
        const int other = threadIdx.x / S::kPieces;
        const int64_t row = (is_query ? item.corpus.begin : item.query_begin) +
                            min(first_other + other, other_size - 1);
        others[other][piece] = load_tamed<kTerm>(other_matrix, row, column);
      }
      __syncthreads();

#pragma unroll 4
      for (int other = 0; other < kStep; ++other) {
        const Piece<T> x = others[other][piece];
#pragma unroll
        for (int r = 0; r < S::kOwnRows; ++r) {
          const T weight = weights[other][first_own + r];
          const Pull<T> pull = {
              1, kUsesDistance ? distances[kUsesDistance ? other : 0][first_own + r] : 1, 1, 1};
#pragma unroll
          for (int i = 0; i < kPiece; ++i) {
            sums[r].values[i] = fma(
                weight, pull.template direction<kTerm>(pairs.metric, own[r].values[i], x.values[i]),
                sums[r].values[i]);
          }
        }
      }
    }

#pragma unroll
    for (int r = 0; r < S::kOwnRows; ++r) {
      if (first_row + first_own + r >= own_size || column >= own_matrix.width) break;
      const int64_t row =
          blockIdx.y * own_matrix.rows + part * own_size + first_row + first_own + r;
      store_piece(task.gradients + row * own_matrix.width + column, sums[r],
                  own_matrix.width - column, own_matrix.width % kPiece == 0);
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
void launch_matrix_gradient(const MatrixGradient<T>& gradient, Device device) {
  const Pairs<T>& pairs = gradient.work.pairs;
  const Matrix<T>& own = gradient.side == Side::Query ? pairs.query : pairs.corpus;
  const dim3 grid(
      blocks_for(gradient_blocks(gradient.parts, own.rows / gradient.parts, own.width), 1),
      gradient.splits);
  visit_gradient_term(pairs.metric, [&](auto term) {
    const auto kernel = own.width <= kMaxNarrowWidth ? gather_matrix_gradient<term.value, Narrow, T>
                                                     : gather_matrix_gradient<term.value, Wide, T>;
    kernel<<<grid, kThreads, 0, device.stream>>>(gradient);
  });
}

template void launch_matrix_gradient(const MatrixGradient<float>&, Device);
template void launch_matrix_gradient(const MatrixGradient<double>&, Device);

}  // namespace torch_knn::cuda
