#pragma once

// A block packs its queries, and then packs and scores one panel of rows after another.

#include "kernels/cuda/exact/filter/fp16_packer.cuh"
#include "kernels/cuda/exact/filter/quant_params.cuh"
#include "kernels/cuda/exact/nearest/nearest.h"

namespace torch_knn::cuda::nearest {

inline constexpr int kThreads = 16 * kWarp;

struct Task {
  Item item;
  Span queries;  // Both count within the item.
  Span rows;
  unsigned split;
};

// What the packing of a query leaves for its threshold.
struct PackedQuery {
  double self_term;
  double scale;
  QueryState state;
};

// A thread has four queries, and eight rows of each panel. A key is an upper score whose
// low bits say which of the thread's rows it belongs to.
class Leaders {
 public:
  static constexpr int kQueries = 4;
  static constexpr int kPanelShare = 8;

  // Stand-ins for infinite scores lie beyond this, since a place would turn infinity into NaN.
  static constexpr float kMaxFinite = kLargest<float> / 2;

  struct Three {
    float best = -kLargest<float>;
    float second = -kLargest<float>;
    float third = -kLargest<float>;
  };

  Three keys[kQueries];

  __device__ static int first_query() { return threadIdx.x / kWarp / 4 * 32; }
  __device__ static int first_row() { return threadIdx.x / kWarp % 4 * 32; }

  __device__ static int query(int q) { return first_query() + q * 8 + lane_id() / 4; }

  // Within the split.
  __device__ static int row_at(int place) {
    return place / kPanelShare * kTileRows + first_row() + place % kPanelShare / 2 * 8 +
           lane_id() % 4 * 2 + place % 2;
  }

  __device__ static int row_of(float key) { return row_at(bits_of(key) % kPlaces); }

  // At least the score, whatever bits the place has replaced.
  __device__ static float upper_score(float key) {
    return fmaf(fabsf(key), kPlaces * 0x1p-22F, key) + 0x1p-126F;
  }

  __device__ static float lower_score(float key) { return -upper_score(-key); }

  __device__ __forceinline__ void offer(int q, int place, float score) {
    const float key = from_bits<float>(bits_of(score) / kPlaces * kPlaces | place);
    Three& own = keys[q];
    const float loser = fminf(own.best, key);
    own = {fmaxf(own.best, key), fmaxf(own.second, loser),
           fmaxf(own.third, fminf(own.second, loser))};
  }

 private:
  static constexpr uint32_t kPlaces = kMaxSplitPanels * kPanelShare;
};

struct PanelFormat {
  __device__ __forceinline__ static void store(uint4* cells, int cell,
                                               float (&values)[kCellColumns]) {
    Fp16::store(cells + cell * kPanelStride, 0, values);
  }
};

class Scanner {
 public:
  __device__ Scanner(const Search<float>& search, const Task& task)
      : search_(search), task_(task), steps_(steps_for(Packing::Fp16, search.query.width)) {}

  // The whole block calls this.
  __device__ __forceinline__ Leaders run(PackedQuery* queries, float* most_bias) {
    __shared__ __align__(8) float biases[kTileRows];
    const int panels = ceil_div(task_.rows.size, kTileRows);
    prefetch(search_.query, task_.item.query_begin + task_.queries.begin, task_.queries.size);
    prefetch_panel(0);
    params_.scale = choose_centre(search_, nullptr, {first_row(), task_.rows.size},
                                  steps_ * kStepColumns, centre());
    pack_queries(queries);
    Leaders leaders;
#pragma unroll 1
    for (int number = 0; number < panels; ++number) {
      pack_rows(number, biases, most_bias);
      prefetch_panel(number + 1);
      __syncthreads();
      score_panel(number, biases, leaders);
    }
    return leaders;
  }

 private:
  using Packer = Fp16Packer<kThreads / kTileRows, PanelFormat>;

  __device__ static float* centre() {
    extern __shared__ __align__(128) char memory[];
    return reinterpret_cast<float*>(memory);
  }

  // The queries have the first.
  __device__ uint4* panel(int which) const {
    return reinterpret_cast<uint4*>(centre() + steps_ * kStepColumns) +
           which * steps_ * kStepCells * kPanelStride;
  }

  __device__ int64_t first_row() const { return task_.item.corpus.begin + task_.rows.begin; }

  __device__ static int own_row() { return threadIdx.x / Packer::kLanes; }

  // Each row's packers ask for it.
  __device__ static void prefetch(const TypedRows<float>& rows, int64_t first, int count) {
    constexpr int kLineBytes = 128;
    if (own_row() >= count) return;
    const int row_bytes = rows.width * rows.value_bytes;
    const char* row = static_cast<const char*>(rows.data) + (first + own_row()) * row_bytes;
#pragma unroll 1
    for (int byte = threadIdx.x % Packer::kLanes * kLineBytes; byte < row_bytes;
         byte += Packer::kLanes * kLineBytes) {
      ptx::prefetch_l1(row + byte);
    }
  }

  __device__ void prefetch_panel(int number) const {
    prefetch(search_.corpus, first_row() + number * kTileRows,
             task_.rows.size - number * kTileRows);
  }

  __device__ RowToPack<float> row_to_pack(const TypedRows<float>& rows, int64_t row,
                                          bool takes_part) const {
    return {{takes_part ? rows[row] : TypedRow<float>{nullptr, 1}, centre(),
             static_cast<int>(rows.width), is_aligned(rows)},
            params_,
            0};
  }

  __device__ __forceinline__ void pack_queries(PackedQuery* queries) const {
    const int own = own_row();
    const int64_t row = task_.item.query_begin + task_.queries.begin + own;
    const bool takes_part = own < task_.queries.size && search_.query_labels.takes_part(row);
    Slot slot;
    const QueryState state = Packer::query(
        search_, steps_, row_to_pack(search_.query, row, takes_part), panel(0) + own_row(), slot);
    if (threadIdx.x % Packer::kLanes != 0) return;
    queries[own] = {slot.self_term, slot.scale, takes_part ? state : QueryState::Excluded};
  }

  __device__ __forceinline__ void pack_rows(int number, float* biases, float* most_bias) const {
    const int own = number * kTileRows + own_row();
    const int64_t row = first_row() + own;
    const bool takes_part = own < task_.rows.size && search_.corpus_labels.takes_part(row);
    const float bias =
        Packer::corpus_row(search_, steps_, row_to_pack(search_.corpus, row, takes_part),
                           panel(1) + own_row())
            .upper;
    if (threadIdx.x % Packer::kLanes != 0) return;
    raise_most_bias(most_bias, usual_most_bias(search_.corpus.width), bias);
    biases[own_row()] = fminf(fmaxf(bias, -kLargest<float>), kLargest<float>);
  }

  // A warp takes 32 queries against 32 rows.
  __device__ __forceinline__ void score_panel(int number, const float* biases,
                                              Leaders& leaders) const {
    const int lane = lane_id();

    const uint32_t queries = ptx::shared_address(panel(0) + Leaders::first_query() +
                                                 lane / 16 * kPanelStride + lane % 16);
    const uint32_t rows = ptx::shared_address(
        panel(1) + Leaders::first_row() + lane / 8 % 2 * kPanelStride + lane / 16 * 8 + lane % 8);
    float sums[2][4][4] = {};  // [16 queries][8 rows][entry of the instruction]
#pragma unroll 2
    for (int offset = 0; offset < steps_ * kPanelStepBytes; offset += kPanelStepBytes) {
      uint32_t a[2][4];
      uint32_t b[2][4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        ptx::ldmatrix_x4(a[i], queries + offset + i * 16 * kCellBytes);
        ptx::ldmatrix_x4(b[i], rows + offset + i * 16 * kCellBytes);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j)
          ptx::mma_m16n8k16_f16(sums[i][j], a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
      }
    }
    float own_biases[Leaders::kPanelShare];
#pragma unroll
    for (int i = 0; i < Leaders::kPanelShare; ++i) own_biases[i] = biases[Leaders::row_at(i)];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Leaders::kPanelShare; ++i) {
#pragma unroll
      for (int q = 0; q < Leaders::kQueries; ++q) {
        leaders.offer(q, number * Leaders::kPanelShare + i,
                      sums[q / 2][i / 2][q % 2 * 2 + i % 2] + own_biases[i]);
      }
    }
  }

  const Search<float>& search_;
  const Task& task_;
  int steps_;
  QuantParams params_ = {};
};

}  // namespace torch_knn::cuda::nearest
