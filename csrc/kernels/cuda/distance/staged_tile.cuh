#pragma once

// The distance function for a thread block's tile of pairs, through shared memory. Each value is
// read and converted once for the tile, and ahead of its use. The sums have measure.cuh's order.

#include "kernels/cuda/distance/measure.cuh"

namespace torch_knn::cuda {

// Each warp has kWarpQueries of the queries, and each of its lanes gets the sums of one of 32 rows.
// With kIsPlain, both sides must be aligned and of the working type.
template <Term kTerm, int kWarps, int kWarpQueries, bool kIsPlain, class T>
class StagedTile {
 public:
  static constexpr int kQueries = kWarps * kWarpQueries;

  // Past the end of a span, its last row repeats.
  __device__ StagedTile(const TypedRows<T>& queries, Span own, const TypedRows<T>& corpus,
                        Span rows)
      : corpus_(corpus),
        rows_left_(rows),
        width_(corpus.width),
        aligned_(is_aligned(queries) && is_aligned(corpus)) {
    find_rows(queries, own, queries_);
    next_tile();
    request(0);
  }

  // Of the next 32 rows. The whole block calls this.
  __device__ __forceinline__ void sum(T (&results)[kWarpQueries]) {
    using Total = std::conditional_t<kTerm == Term::Largest, T, double>;
    Total totals[kWarpQueries] = {};
    for (int64_t begin = 0; begin < width_; begin += kSumBlock) {
      T sums[kWarpQueries][kTeamLanes] = {};
      const int size = min(width_ - begin, kSumBlock);
#pragma unroll 1
      for (int offset = 0; offset < size; offset += kColumns) {
        const Stage& stage = store();
        const int64_t next = begin + offset + kColumns;
        if (next >= width_) next_tile();
        request(next < width_ ? next : 0);
        __syncthreads();
        add_terms(stage, sums);
      }
#pragma unroll
      for (int q = 0; q < kWarpQueries; ++q) {
        totals[q] =
            join_terms<kTerm, Total>(totals[q], detail::join_lanes<kTerm, kTeamLanes>(sums[q]));
      }
    }
#pragma unroll
    for (int q = 0; q < kWarpQueries; ++q) results[q] = static_cast<T>(totals[q]);
  }

 private:
  static constexpr int kColumns = kTeamLanes * kVecSize;
  static constexpr int kTeams = kWarps * kWarp / kTeamLanes;
  static constexpr int kQueryLoads = kQueries / kTeams;
  static constexpr int kRowLoads = kWarp / kTeams;

  struct Stage {
    Vec4<T> queries[kQueries][kTeamLanes];
    Vec4<T> rows[kWarp][kTeamLanes];
  };

  __device__ static int team() { return threadIdx.x / kTeamLanes; }
  __device__ static int member() { return threadIdx.x % kTeamLanes; }

  template <int kLoads>
  __device__ static void find_rows(const TypedRows<T>& side, Span span,
                                   TypedRow<T> (&rows)[kLoads]) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      rows[i] = side[span.begin + min(int64_t{i * kTeams + team()}, span.size - 1)];
  }

  __device__ __forceinline__ void next_tile() {
    find_rows(corpus_, rows_left_, rows_);
    rows_left_ = {rows_left_.begin + kWarp, rows_left_.size - kWarp};
  }

  template <int kLoads>
  __device__ __forceinline__ void load(const TypedRow<T> (&rows)[kLoads], int64_t column,
                                       Vec4<T> (&vecs)[kLoads]) const {
    if constexpr (kIsPlain) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) vecs[i] = load_vec4(rows[i].values(), column, width_, true);
    } else {
      load_typed<kLoads>(rows, column, width_, aligned_, vecs);
    }
  }

  // Columns past the width are 0, and add nothing.
  __device__ __forceinline__ void request(int64_t first_column) {
    const int64_t column = first_column + member() * kVecSize;
    if (column < width_) {
      load(queries_, column, loaded_queries_);
      load(rows_, column, loaded_rows_);
      return;
    }
#pragma unroll
    for (Vec4<T>& vec : loaded_queries_) vec = {};
#pragma unroll
    for (Vec4<T>& vec : loaded_rows_) vec = {};
  }

  // Two stages take turns, so one barrier for each is enough.
  __device__ __forceinline__ const Stage& store() {
    __shared__ Stage stages[2];
    Stage& stage = stages[turn_ ^= 1];
    const auto scaled = [](Vec4<T> vec, const TypedRow<T>& row) {
#pragma unroll
      for (T& value : vec.values)
        value = kTerm == Term::UnitDifference ? value * row.inverse_norm : value;
      return vec;
    };
#pragma unroll
    for (int i = 0; i < kQueryLoads; ++i)
      stage.queries[i * kTeams + team()][member()] = scaled(loaded_queries_[i], queries_[i]);
#pragma unroll
    for (int i = 0; i < kRowLoads; ++i)
      stage.rows[i * kTeams + team()][member()] = scaled(loaded_rows_[i], rows_[i]);
    return stage;
  }

  __device__ __forceinline__ static void add_terms(const Stage& stage,
                                                   T (&sums)[kWarpQueries][kTeamLanes]) {
    Vec4<T> rows[kTeamLanes];
#pragma unroll
    for (int r = 0; r < kTeamLanes; ++r) rows[r] = stage.rows[lane_id() - member() + r][member()];
#pragma unroll
    for (int q = 0; q < kWarpQueries; ++q) {
      const Vec4<T> own = stage.queries[threadIdx.x / kWarp * kWarpQueries + q][member()];
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) {
#pragma unroll
        for (int r = 0; r < kTeamLanes; ++r)
          sums[q][r] = add_term<kTerm>(sums[q][r], own.values[i], rows[r].values[i]);
      }
    }
  }

  const TypedRows<T>& corpus_;
  Span rows_left_;
  int64_t width_;
  bool aligned_;
  int turn_ = 0;
  TypedRow<T> queries_[kQueryLoads];
  TypedRow<T> rows_[kRowLoads];
  Vec4<T> loaded_queries_[kQueryLoads];
  Vec4<T> loaded_rows_[kRowLoads];
};

}  // namespace torch_knn::cuda
