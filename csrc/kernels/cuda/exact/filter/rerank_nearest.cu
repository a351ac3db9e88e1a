// With k = 1 a warp has too little to do for one query, so these give each thread its own.

#include "kernels/cuda/distance/measure.cuh"
#include "kernels/cuda/exact/filter/shortlist.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads)
    set_nearest_thresholds(const __grid_constant__ FilterWork<float> work) {
  const auto highest_of = [](const float* scores, int count, int64_t /*k*/) {
    float highest = -kInfinity<float>;
    for (int i = 0; i < count; ++i) {
      if (isfinite(scores[i])) highest = fmaxf(highest, scores[i]);
    }
    return highest;
  };
  open_list(work.chunk, thread_in_grid(), first_threshold(work, thread_in_grid(), highest_of));
}

struct Leader {
  HitMask hit_mask = {};
  float score = -kInfinity<float>;
  float runner_up = -kInfinity<float>;  // The best score of the other hit masks.
};

__device__ Leader leader_of(const Chunk& chunk, int64_t index) {
  Leader leader;
  const int64_t first = index * chunk.list_capacity;
  for (int64_t i = first; i < first + chunk.list_sizes[index]; ++i) {
    const float score = chunk.hit_scores[i];
    leader.runner_up = fmaxf(leader.runner_up, fminf(leader.score, score));
    if (score <= leader.score) continue;
    leader.score = score;
    leader.hit_mask = chunk.hit_masks[i];
  }
  return leader;
}

template <Term kTerm, int kLanes>
__global__ void __launch_bounds__(kThreads)
    rerank_nearest(const __grid_constant__ FilterWork<float> work) {
  const auto& [search, fallback, retry, pilot, scope, corpus, chunk] = work;
  const int64_t index = thread_in_grid();
  const Slot slot = chunk.slots[index];
  const bool is_listed = slot.state == QueryState::Packed && Shortlist::is_complete(work, index);
  const Leader leader = is_listed ? leader_of(chunk, index) : Leader();
  const bool is_single = __popc(leader.hit_mask.bits) == 1;
  const Item item = search.items[is_single ? slot.item : 0];
  const uint32_t row_index =
      is_single ? corpus.indices[leader.hit_mask.position(__ffs(leader.hit_mask.bits) - 1)] : 0;
  const TypedRow<float> query = search.query[is_single ? item.query_begin + slot.offset : 0];
  const TypedRow<float> row = search.corpus[is_single ? item.corpus.begin + row_index : 0];

  const int64_t width = search.query.width;
  const bool aligned = is_aligned(search.query) && is_aligned(search.corpus);
  float sum = 0;
#pragma unroll 2
  for (int lane = 0; lane < kLanes; ++lane) {
    const float own =
        sum_of_pair<kTerm, kLanes>(row_of_lane<kTerm, kLanes>(query, lane),
                                   row_of_lane<kTerm, kLanes>(row, lane), width, aligned);
    if (threadIdx.x % kLanes == lane) sum = own;
  }
  if (!is_single) return;
  const float rank = search.rank(sum, query, row);
  if (isfinite(rank) &&
      leader.runner_up < Fp16Bounds(search, corpus.steps).threshold_from_rank(slot, rank)) {
    search.output().write(item.output.begin + slot.offset, 0, {rank, row_index}, item.index_base);
    chunk.slots[index].state = QueryState::Absent;
  }
}

}  // namespace

void launch_set_nearest_thresholds(const FilterWork<float>& work, Device device) {
  set_nearest_thresholds<<<work.chunk.slot_count() / kThreads, kThreads, 0, device.stream>>>(work);
}

void launch_rerank_nearest(const FilterWork<float>& work, Device device) {
  visit_product_measure(work.search.metric, work.search.query.width, [&](auto term, auto lanes) {
    rerank_nearest<term.value, lanes.value>
        <<<work.chunk.slot_count() / kThreads, kThreads, 0, device.stream>>>(work);
  });
}

}  // namespace torch_knn::cuda
