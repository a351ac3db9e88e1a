// One warp a query, before and after the collecting scan.

#include "kernels/cuda/core/shared_memory.cuh"
#include "kernels/cuda/distance/measure.cuh"
#include "kernels/cuda/exact/filter/shortlist.cuh"
#include "kernels/cuda/select/kth_highest.cuh"
#include "kernels/cuda/select/selector.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = kRerankWarps * kWarp;

__global__ void __launch_bounds__(kThreads)
    set_thresholds(const __grid_constant__ FilterWork work) {
  set_threshold(work, warp_in_grid(), lane_id() == 0, kth_highest);
}

__device__ void hand_back(const FallbackList& fallback, const Slot& slot, const Item& item) {
  if (lane_id() == 0) list_for_fallback(fallback, slot, item);
}

// One thread a query.
__global__ void __launch_bounds__(kThreads) accept_best(const __grid_constant__ FilterWork work) {
  const auto& [search, fallback, corpus, chunk] = work;
  const int64_t index = thread_in_grid();
  const Slot slot = chunk.slots[index];
  if (slot.state == QueryState::Absent) return;
  const Item item = search.items[slot.item];
  if (slot.state != QueryState::Packed ||
      !Bounds(search, corpus.steps).is_telling(slot, chunk.best_scores[index])) {
    return list_for_fallback(fallback, slot, item);
  }
  search.indices[item.output.begin + slot.offset] =
      item.index_base + corpus.row_at(corpus.quant_params[item.corpus_part],
                                      chunk.best_positions[index], item.corpus.size);
}

// Hands out the packed positions of a round's hit masks, a warpful at a time.
class Survivors {
 public:
  __device__ explicit Survivors(const Shortlist& list) : list_(list) {}

  // Fills the front of `queue`, and returns how much of it.
  __device__ int next(uint32_t (&queue)[kWarp]) {
    int size = 0;
    __syncwarp();
    while (size < kWarp) {
      const unsigned votes = __ballot_sync(kAllLanes, hit_mask_.bits != 0);
      if (votes == 0) {
        if (cursor_ >= list_.size()) break;
        const int i = cursor_ + lane_id();
        if (i < list_.size()) hit_mask_ = list_[i];
        cursor_ += kWarp;
        continue;
      }
      const int place = size + votes_before(votes);
      if (hit_mask_.bits != 0 && place < kWarp) {
        queue[place] = hit_mask_.position(__ffs(hit_mask_.bits) - 1);
        hit_mask_.bits &= hit_mask_.bits - 1;
      }
      size = min(kWarp, size + __popc(votes));
    }
    __syncwarp();
    return size;
  }

 private:
  const Shortlist& list_;
  int cursor_ = 0;
  HitMask hit_mask_ = {};
};

template <Term kTerm, int kLanes, bool kNarrow>
__global__ void __launch_bounds__(kThreads, 5)
    rerank(const __grid_constant__ FilterWork work, const SelectorSpace<float> space) {
  const auto& [search, fallback, corpus, chunk] = work;
  __shared__ uint32_t queues[kRerankWarps][kWarp];
  const int warp = threadIdx.x / kWarp;
  const int64_t index = warp_in_grid();
  const Slot slot = chunk.slots[index];
  if (slot.state == QueryState::Absent) return;
  const Item item = search.items[slot.item];
  if (!Shortlist::is_complete(chunk, index)) return hand_back(fallback, slot, item);

  const auto query = search.query.at<kNarrow>(item.query_begin + slot.offset);
  const QuantParams params = corpus.quant_params[item.corpus_part];
  const int64_t width = search.query.width;
  const bool aligned = is_aligned(search.query) && is_aligned(search.corpus);
  auto selector = Selector<float>::create(space, warp, kRerankWarps);
  int64_t budget = pair_budget(search, item);

  Shortlist list(search, chunk, index, kWarp, kth_highest);
#pragma unroll 1
  while (true) {
    Survivors survivors(list);
    while (const int size = survivors.next(queues[warp])) {
      budget -= size;
      if (budget < 0) return hand_back(fallback, slot, item);
      const bool present = lane_id() < size;
      const uint32_t row_index =
          present ? corpus.row_at(params, queues[warp][lane_id()], item.corpus.size) : 0;
      const auto row = search.corpus.at<kNarrow>(present ? item.corpus.begin + row_index : 0);
      float sum[1];
      sums_of_tile<kTerm, kLanes>(&query, row, width, aligned, sum);
      Candidate<float> candidate = Candidate<float>::padding();
      if (present && !search.is_excluded_self(slot.offset, row_index)) {
        candidate = {search.rank(sum[0], query, row), row_index};
      }
      selector.offer(candidate, space);
    }
    selector.settle(space);
    if (list.is_last_round()) break;
    list.start_last_round(
        Bounds(search, corpus.steps).threshold_from_rank(slot, selector.limit.rank));
  }
  write_selection(selector, search.output(), item.output.begin + slot.offset, item.index_base);
}

}  // namespace

void launch_set_thresholds(const FilterWork& work, Device device) {
  set_thresholds<<<work.chunk.slot_count() / kRerankWarps, kThreads, 0, device.stream>>>(work);
}

void launch_accept_best(const FilterWork& work, Device device) {
  accept_best<<<work.chunk.slot_count() / kThreads, kThreads, 0, device.stream>>>(work);
}

void launch_rerank(const FilterWork& work, const SelectorSpace<float>& selectors, Device device) {
  visit_product_measure(work.search.metric, work.search.query.width, [&](auto term, auto lanes) {
    visit_narrowness(work.search, [&](auto narrow) {
      SharedMemoryKernel<rerank<term.value, lanes.value, narrow.value>,
                         kSelectorSharedBytes>::launch(work.chunk.slot_count() / kRerankWarps,
                                                       kThreads,
                                                       selectors.shared_bytes(kRerankWarps), device,
                                                       work, selectors);
    });
  });
}

}  // namespace torch_knn::cuda
