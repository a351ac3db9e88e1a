// The windows of the gradient of pairwise_distance.

#include "kernels/common/distance/centres.h"
#include "kernels/cuda/distance/window_near.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = 256;

// A thread takes one cell of a patch, and a warp 8 queries against 32 corpus rows.
__global__ void __launch_bounds__(kHasMma ? kThreads : kWarp)
    weigh_pairs(const __grid_constant__ Window window,
                const __grid_constant__ PairGradients<float> work) {
  if constexpr (kHasMma) {
    const int warp = warp_in_grid();
    const int patches = window.corpus.taken.size / kPatchRows;
    const int bands = window.query.taken.size / 8;
    const int item = warp / patches / bands;
    const int query = warp / patches % bands * 8 + lane_id() / 4;
    const int first_row = warp % patches * kPatchRows + lane_id() % 4 * kCellColumns;
    const int64_t m = window.corpus.part_size;
    const int64_t offset = window.query.offset_of(query);
    const int64_t first = ((window.items.begin + item) * window.query.part_size + offset) * m;
    const float own_square = window.query.rows[window.query.slot_of(item, query)].square;
    const SplitRow* rows = window.corpus.rows + window.corpus.slot_of(item, first_row);
    const auto is_whole = [&](const float* matrix) {
      return is_aligned(RowsView<float>{matrix, 0, m, nullptr});
    };
    float weights[kCellColumns] = {};
    uint32_t near = 0;
#pragma unroll
    for (int start = 0; start < kCellColumns; start += kVecSize) {
      const int64_t column = window.corpus.offset_of(first_row + start);
      if (offset >= window.query.part_size || column >= m) break;
      const Vec4<float> distances =
          load_vec4(work.distances + first, column, m, is_whole(work.distances));
      const float only = *work.upstream;
      const Vec4<float> upstream =
          work.upstream_stride == 0
              ? Vec4<float>{only, only, only, only}
              : load_vec4(work.upstream + first, column, m, is_whole(work.upstream));
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) {
        const float distance = distances.values[i];
        if (column + i >= m || upstream.values[i] == 0 || !isfinite(distance)) continue;
        const float total = own_square + rows[start + i].square;
        float weight = upstream.values[i];
        float square = window.metric == Metric::Cosine ? 2 * distance : distance;
        if (window.metric == Metric::InnerProduct) square = total;
        if (window.metric == Metric::Euclidean) {
          weight *= ptx::rcp_approx(distance);
          square *= distance;
        }
        if (square >= kNearShare * total && fabsf(weight) < kMostWeight) {
          weights[start + i] = weight;
        } else if (distance != 0 || window.metric != Metric::Euclidean) {
          near |= 1U << (start + i);
        }
      }
    }
    store_weights(weight_cell(window, item, query, first_row), weights);
    mark_near(window, item, query, first_row, near);
  }
}

struct StoredPairs {
  PairGradients<float> work;

  template <Term kTerm>
  __device__ PairGrad<float> grad(Side side, int64_t number, int64_t own, int64_t other) const {
    if (other < 0) return {};
    const Item item = work.pairs.items[number];
    const int64_t query = side == Side::Query ? own : other;
    const int64_t row = side == Side::Query ? other : own;
    const PairGrad<float> of_query =
        work.pair_grad((item.output.begin + query) * work.pairs.k + row,
                       {item.query_begin + query, item.corpus.begin + row});
    return side == Side::Query ? of_query : of_query.swapped();
  }
};

}  // namespace

void launch_pairwise_weights(const Window& window, const PairGradients<float>& work,
                             Device device) {
  const int64_t pairs = window.items.size * window.query.taken.size * window.corpus.taken.size;
  weigh_pairs<<<pairs / kCellColumns / kThreads, kThreads, 0, device.stream>>>(window, work);
}

void launch_pairwise_near(const Window& window, const PairGradients<float>& work, Device device) {
  launch_near_gradients(window, {work.query_gradient, work.corpus_gradient, nullptr},
                        StoredPairs{work}, device);
}

}  // namespace torch_knn::cuda
