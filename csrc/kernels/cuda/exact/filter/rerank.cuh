#pragma once

// What one warp does for a query, before and after the collecting scan.

#include "kernels/cuda/distance/measure.cuh"
#include "kernels/cuda/exact/filter/shortlist.cuh"
#include "kernels/cuda/select/kth_highest.cuh"
#include "kernels/cuda/select/selector.cuh"

namespace torch_knn::cuda {

// Whether so many of the sample's sets reach the threshold that the query would overflow its list
// or its budget. A set that reaches it may hide several hits.
template <class T>
__device__ bool is_saturated(const FilterWork<T>& work, int64_t index, float threshold) {
  constexpr int kHitsPerFullSet = 4;
  const Chunk& chunk = work.chunk;
  int sets = 0;
  int reaching = 0;
  for (int i = lane_id(); i < chunk.maxima_per_slot; i += kWarp) {
    const float maximum = chunk.maxima[index * chunk.maxima_per_slot + i];
    sets += isfinite(maximum);
    reaching += maximum >= threshold;
  }
  sets = count_lanes(sets);
  reaching = count_lanes(reaching);
  const int64_t k = pairs_needed(work.search);
  if (reaching < 2 * k + 8) return false;
  if (reaching == sets)
    return int64_t{sets} * kHitsPerFullSet * chunk.sampling >= least_pair_budget(k);
  return -logf(1 - static_cast<float>(reaching) / sets) * sets * chunk.sampling >
         usual_hits(k, chunk.sampling);
}

template <class T>
__device__ void set_threshold(const FilterWork<T>& work, int64_t index) {
  const float threshold = first_threshold(work, index, kth_highest);
  // Handing such queries on at once spares the scan of a block that has no others.
  const bool is_hopeless = work.retry.reaches && !work.chunk.has_two_phases && !isnan(threshold) &&
                           is_saturated(work, index, threshold);
  if (lane_id() != 0) return;
  if (!is_hopeless) return open_list(work.chunk, index, threshold);
  work.chunk.thresholds[index] = threshold;
  hand_on(work, index);
}

// Hands out the packed positions of a round's hit masks, a warpful at a time.
class Survivors {
 public:
  __device__ explicit Survivors(const Shortlist& list) : list_(list) {}

  // Fills the front of `queue`, and returns how much of it.
  __device__ int next(int64_t* queue) {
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

// Raises the threshold, and drops the hit masks below it. Returns how many are left.
__device__ inline __noinline__ int thin_list(const Chunk& chunk, int64_t index, float threshold) {
  threshold = fmaxf(threshold, chunk.thresholds[index]);
  HitMask* masks = chunk.hit_masks + index * chunk.list_capacity;
  float* scores = chunk.hit_scores + index * chunk.list_capacity;
  const int size = chunk.list_sizes[index];
  int kept = 0;
  for (int first = 0; first < size; first += kWarp) {
    const int i = min(first + lane_id(), size - 1);
    const float score = scores[i];
    const bool stays = first + lane_id() < size && score >= threshold;
    const HitMask mask = stays ? masks[i] : HitMask{};
    __syncwarp();
    const unsigned votes = __ballot_sync(kAllLanes, stays);
    if (stays) {
      masks[kept + votes_before(votes)] = mask;
      scores[kept + votes_before(votes)] = score;
    }
    kept += __popc(votes);
  }
  __syncwarp();
  if (lane_id() == 0) {
    chunk.thresholds[index] = threshold;
    chunk.list_sizes[index] = kept;
  }
  __syncwarp();
  return kept;
}

// `queue` is a warpful of shared memory.
template <Term kTerm, int kLanes, bool kNarrow, class T>
__device__ __forceinline__ void rerank_query(const FilterWork<T>& work,
                                             const SelectorSpace<T>& space, Tightening tightening,
                                             int64_t index, int64_t* queue) {
  const Search<T>& search = work.search;
  const Chunk& chunk = work.chunk;
  const Slot& slot = chunk.slots[index];
  if (slot.state == QueryState::Absent) return;
  if (slot.state == QueryState::Excluded && tightening.most_hits > 0) return;
  const auto give_up = [&] {
    __syncwarp();
    if (lane_id() != 0) return;
    hand_on(work, index);
    if (tightening.most_pilot_hits > 0) atomicAdd(work.pilot.failures, 1);
  };
  // Other warps may make the pilot fail meanwhile.
  if (!__all_sync(kAllLanes, Shortlist::is_complete(work, index))) return give_up();

  const Item item = search.items[slot.item];
  const int64_t offset = slot.offset;
  const auto query = search.query.template at<kNarrow>(item.query_begin + offset);
  const int64_t width = search.query.width;
  const bool aligned = is_aligned(search.query) && is_aligned(search.corpus);
  auto selector = Selector<T>::create(space, threadIdx.x / kWarp, blockDim.x / kWarp);
  const bool tightens = tightening.most_hits > 0;
  int64_t budget = tightens ? 8 * pairs_needed(search) + 512 : pair_budget(work, item);

  // Clipping loosens a query's first threshold, but not the one that measuring gives.
  const bool is_clipped =
      slot.drift > 1.25F * slot.rounding_drift && search.metric != Metric::InnerProduct;
  if (tightens && !is_clipped && chunk.list_sizes[index] > tightening.most_listed) return give_up();

  // The masks are read one warpful after another, and each read would wait for memory.
  constexpr int kMasksPerLine = 128 / sizeof(HitMask);
  if (lane_id() * kMasksPerLine < chunk.list_sizes[index]) {
    ptx::prefetch_l1(chunk.hit_masks + index * chunk.list_capacity + lane_id() * kMasksPerLine);
  }
  Shortlist list(search, chunk, index, kWarp, kth_highest);
#pragma unroll 1
  for (int round = 1;; ++round) {
    Survivors survivors(list);
    while (const int size = survivors.next(queue)) {
      budget -= size;
      if (budget < 0) return give_up();
      const bool present = lane_id() < size;
      const uint32_t row_index = present ? work.corpus.indices[queue[lane_id()]] : 0;
      const auto row =
          search.corpus.template at<kNarrow>(present ? item.corpus.begin + row_index : 0);
      T sum[1];
      sums_of_tile<kTerm, kLanes>(&query, row, width, aligned, sum);
      Candidate<T> candidate = Candidate<T>::padding();
      if (present && !search.is_excluded_self(offset, row_index)) {
        candidate = {search.rank(sum[0], query, row), row_index};
      }
      selector.offer(candidate, space);
    }
    selector.settle(space);
    if (list.is_last_round() && !tightens) break;
    const float threshold = threshold_from_neighbor(work, index, selector.limit);
    if (work.corpus.packing != Packing::Int8 && !tightens) {
      list.start_last_round(threshold);
      continue;
    }
    // int8's scores put fewer of the neighbours first. So each further round takes four times as
    // many, until few are left.
    const int left = thin_list(chunk, index, threshold);
    const int64_t next = max(pairs_needed(search), int64_t{8}) << 2 * round;
    if (tightens && (list.is_last_round() || round > 1 || left <= tightening.most_hits / 4)) {
      if (left > tightening.most_hits) return give_up();
      if (lane_id() != 0) return;
      chunk.is_live[index / kBlockSlots].in_phase[1] = true;
      if (tightening.most_pilot_hits > 0 && left > tightening.most_pilot_hits)
        atomicAdd(work.pilot.failures, 1);
      return;
    }
    list.resize(left);
    const float low = left > next ? kth_highest(list.scores(), left, next) : threshold;
    low > threshold ? list.start_round(low) : list.start_last_round(threshold);
  }
  write_selection(selector, search.output(), item.output.begin + offset, item.index_base);
}

// Calls visitor(term, lanes) for a metric that the filter serves.
template <class T, class Visitor>
void visit_filter_measure(const Search<T>& search, Visitor&& visitor) {
  if constexpr (std::is_same_v<T, float>) {
    if (search.metric.is_binary()) {
      return visit_lanes(search.query.width,
                         [&](auto lanes) { visitor(TermConstant<Term::Bits>{}, lanes); });
    }
  }
  visit_product_measure(search.metric, search.query.width, visitor);
}

}  // namespace torch_knn::cuda
