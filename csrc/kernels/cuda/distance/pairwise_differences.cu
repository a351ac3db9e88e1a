#include "kernels/cuda/core/vec4.cuh"
#include "kernels/cuda/core/warp.cuh"
#include "kernels/cuda/distance/pairwise.h"

namespace torch_knn::cuda {
namespace {

// A block takes half a tile, and a thread 8 queries by 4 corpus rows of that.
constexpr int kThreads = 256;
constexpr int kQueries = kTileRows;
constexpr int kRows = kTileRows / 2;
constexpr int kOwnQueries = 8;
constexpr int kColumns = 16;

template <class T, int kCount>
struct Panel {
  // The spare Vec4 spreads the transposing stores over the banks.
  Vec4<T> columns[kColumns][kCount / kVecSize + 1];

  // Rows past the last repeat it, and columns past the width are 0.
  template <Term kTerm>
  __device__ void load(const TypedRows<T>& view, Span rows, int64_t first_column) {
    const int offset = threadIdx.x % (kColumns / kVecSize) * kVecSize;
#pragma unroll
    for (int i = threadIdx.x / (kColumns / kVecSize); i < kCount;
         i += kThreads / (kColumns / kVecSize)) {
      const TypedRow<T> row = view[rows.begin + min(int64_t{i}, rows.size - 1)];
      Vec4<T> vec = {};
      if (first_column + offset < view.width) {
        vec = load_vec4(row, first_column + offset, view.width, is_aligned(view));
      }
#pragma unroll
      for (int j = 0; j < kVecSize; ++j) {
        columns[offset + j][i / kVecSize].values[i % kVecSize] =
            kTerm == Term::UnitDifference ? vec.values[j] * row.inverse_norm : vec.values[j];
      }
    }
  }
};

template <Term kTerm, class T>
struct HalfTile {
  const Pairs<T>& pairs;
  Panel<T, kQueries>& left;
  Panel<T, kRows>& right;
  Span queries;
  Span rows;

  // Gathers step(sum, q, r, query value, corpus value) over the columns, block by block.
  template <Term kJoin, class Step>
  __device__ __forceinline__ void gather(T (&totals)[kOwnQueries][kVecSize], Step step) const {
    const int64_t width = pairs.query.width;
    for (int64_t block = 0; block < width; block += kSumBlock) {
      T sums[kOwnQueries][kVecSize] = {};
      for (int64_t first = block; first < min(width, block + kSumBlock); first += kColumns) {
        __syncthreads();
        left.template load<kTerm>(pairs.query, queries, first);
        right.template load<kTerm>(pairs.corpus, rows, first);
        __syncthreads();
        const int columns = min(int64_t{kColumns}, width - first);
#pragma unroll 4
        for (int column = 0; column < columns; ++column) {
          const Vec4<T> x = right.columns[column][threadIdx.x % 16];
          const Vec4<T> own[2] = {left.columns[column][threadIdx.x / 16 * 2],
                                  left.columns[column][threadIdx.x / 16 * 2 + 1]};
#pragma unroll
          for (int q = 0; q < kOwnQueries; ++q) {
#pragma unroll
            for (int r = 0; r < kVecSize; ++r) {
              sums[q][r] =
                  step(sums[q][r], q, r, own[q / kVecSize].values[q % kVecSize], x.values[r]);
            }
          }
        }
      }
#pragma unroll
      for (int q = 0; q < kOwnQueries; ++q) {
#pragma unroll
        for (int r = 0; r < kVecSize; ++r)
          totals[q][r] = join_terms<kJoin>(totals[q][r], sums[q][r]);
      }
    }
  }
};

// Out of line, so that its rare branches are compiled once.
template <class T>
__device__ __noinline__ T finish(const Pairs<T>& pairs, T sum, int64_t query, int64_t row) {
  return distance_from_sum(pairs.metric, sum, pairs.query[query], pairs.corpus[row],
                           pairs.query.width);
}

template <Term kTerm, bool kHasPowers, class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == sizeof(float) && !kHasPowers ? 2 : 1)
    measure_tiles(const __grid_constant__ Pairs<T> pairs, const bool* chosen, T* distances) {
  __shared__ Panel<T, kQueries> left;
  __shared__ Panel<T, kRows> right;
  const PairwiseTiles tiles(pairs);
  const Metric metric = pairs.metric;
  if (chosen) {
    bool has_work = false;
    for (int64_t half = blockIdx.x + int64_t{threadIdx.x} * gridDim.x; half < 2 * tiles.count;
         half += int64_t{kThreads} * gridDim.x) {
      has_work |= chosen[half / 2];
    }
    if (!__syncthreads_or(has_work)) return;
  }
  for (int64_t half = blockIdx.x; half < 2 * tiles.count; half += gridDim.x) {
    if (chosen && !chosen[half / 2]) continue;
    const PairwiseTiles::Place place = tiles[half / 2];
    const Item item = pairs.items[place.item];
    const int64_t first_query = place.down * kQueries;
    const int64_t first_row = place.across * kTileRows + half % 2 * kRows;
    if (first_row >= pairs.k) continue;
    const HalfTile<kTerm, T> tile = {
        pairs,
        left,
        right,
        {item.query_begin + first_query, item.output.size - first_query},
        {item.corpus.begin + first_row, pairs.k - first_row}};

    T sums[kOwnQueries][kVecSize] = {};
    tile.template gather<kTerm>(
        sums, [](T sum, int, int, T own, T other) { return add_term<kTerm>(sum, own, other); });
    T powers[kOwnQueries][kVecSize] = {};
    if constexpr (kHasPowers) {
      const auto p = static_cast<T>(metric.parameter);
      tile.template gather<Term::Power>(powers, [&](T sum, int q, int r, T own, T other) {
        return sum + power_of_ratio(ratio_of(abs(own - other), sums[q][r]), p);
      });
    }

    const int column = threadIdx.x % 16 * kVecSize;
#pragma unroll
    for (int q = 0; q < kOwnQueries; ++q) {
      const int query = threadIdx.x / 16 * kOwnQueries + q;
      if (query >= tile.queries.size || column >= tile.rows.size) break;
      Vec4<T> results;
#pragma unroll
      for (int r = 0; r < kVecSize; ++r) {
        const T sum = sums[q][r];
        if (!isfinite(sum) || kTerm == Term::UnitDifference || kTerm == Term::Bits) {
          results.values[r] =
              finish(pairs, sum, tile.queries.begin + query,
                     tile.rows.begin + min(int64_t{column + r}, tile.rows.size - 1));
        } else if (kHasPowers) {
          results.values[r] = minkowski_from(metric.parameter, sum, powers[q][r]);
        } else {
          results.values[r] = kTerm == Term::Product        ? 0 - sum
                              : metric == Metric::Euclidean ? sqrt(sum)
                                                            : sum;
        }
      }
      T* target =
          distances + (item.output.begin + first_query + query) * pairs.k + first_row + column;
      store_vec4(target, results, tile.rows.size - column, pairs.k % kVecSize == 0);
    }
  }
}

}  // namespace

template <class T>
void launch_pairwise_differences(const Pairs<T>& pairs, const bool* chosen, T* distances,
                                 Device device) {
  // Most flags are clear, so then a few blocks look through them all.
  const int64_t halves = 2 * PairwiseTiles(pairs).count;
  const unsigned blocks =
      blocks_for(chosen ? std::min<int64_t>(halves, 8 * device.multiprocessors + 1) : halves, 1);
  if (pairs.metric == Metric::Minkowski) {
    measure_tiles<Term::Largest, true>
        <<<blocks, kThreads, 0, device.stream>>>(pairs, chosen, distances);
    return;
  }
  visit_term<T>(pairs.metric, [&](auto term) {
    measure_tiles<term.value, false>
        <<<blocks, kThreads, 0, device.stream>>>(pairs, chosen, distances);
  });
}

TORCH_KNN_INSTANTIATE(launch_pairwise_differences);

}  // namespace torch_knn::cuda
