// One thread block a query, for a large k, or for wide rows and few queries.

#include "kernels/cuda/core/shared_memory.cuh"
#include "kernels/cuda/distance/measure.cuh"
#include "kernels/cuda/exact/filter/shortlist.cuh"
#include "kernels/cuda/select/block_selector.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kMaxThreads = kMaxSelectorThreads<float>;

// A score that k finite ones reach, and few more; -inf if there are fewer.
__device__ float near_kth_highest(const float* scores, int count, int k) {
  BlockSelector<float> selector(k);
  selector.offer_each(count, [&](int64_t i) {
    return Candidate<float>{isfinite(scores[i]) ? -scores[i] : kNaN<float>,
                            static_cast<uint32_t>(i)};
  });
  selector.tighten();
  return -selector.limit.rank;
}

__global__ void __launch_bounds__(kMaxThreads)
    set_thresholds_by_blocks(const __grid_constant__ FilterWork work) {
  set_threshold(work, blockIdx.x, threadIdx.x == 0, near_kth_highest);
}

// Hands out the packed positions of a round's hit masks, one a thread.
struct BlockSurvivors {
  const Shortlist& list;
  int cursor;
  HitMask hit_mask = {};

  // Fills the front of `queue`, and returns how much of it.
  __device__ int next(uint32_t* queue) {
    __shared__ int taken;
    __syncthreads();
    if (threadIdx.x == 0) taken = 0;
    __syncthreads();
    while (true) {
      for (; hit_mask.bits == 0 && cursor < list.size(); cursor += blockDim.x)
        hit_mask = list[cursor];
      if (hit_mask.bits == 0) break;
      const int place = atomicAdd(&taken, 1);
      if (place >= blockDim.x) break;
      queue[place] = hit_mask.position(__ffs(hit_mask.bits) - 1);
      hit_mask.bits &= hit_mask.bits - 1;
    }
    __syncthreads();
    return min(taken, blockDim.x);
  }
};

// Teams of lanes share out the first `size` of the item's `indices`.
template <Term kTerm, int kLanes>
__device__ __forceinline__ void sum_pairs(const Search<float>& search, TypedRow<float> query,
                                          Span corpus, const uint32_t* indices, int size,
                                          float* sums) {
  const bool aligned = is_aligned(search.query) && is_aligned(search.corpus);
  for (int thread = threadIdx.x; (thread - lane_id()) / kLanes < size; thread += blockDim.x) {
    const int i = thread / kLanes;
    const TypedRow<float> row = search.corpus[corpus.begin + indices[min(i, size - 1)]];
    const float sum = sum_of_pair<kTerm, kLanes>(query, row, search.query.width, aligned);
    if (i < size && thread % kLanes == 0) sums[i] = sum;
  }
}

template <Term kTerm, int kLanes>
__global__ void __launch_bounds__(kMaxThreads, 2)
    rerank_by_blocks(const __grid_constant__ FilterWork work) {
  const auto& [search, fallback, corpus, chunk] = work;
  __shared__ uint32_t queue[kMaxThreads];
  __shared__ float sums[kMaxThreads];
  const int64_t index = blockIdx.x;
  const Slot& slot = chunk.slots[index];
  if (slot.state == QueryState::Absent) return;
  const Item item = search.items[slot.item];
  const auto hand_back = [&] {
    if (threadIdx.x == 0) list_for_fallback(work.fallback, slot, item);
  };
  if (!Shortlist::is_complete(chunk, index)) return hand_back();

  const TypedRow<float> query = search.query[item.query_begin + slot.offset];
  int64_t budget = pair_budget(search, item);

  Shortlist list(search, chunk, index, pairs_needed(search), near_kth_highest);
  BlockSelector<float> selector(search.reachable_k());
#pragma unroll 1
  while (true) {
    BlockSurvivors survivors = {list, static_cast<int>(threadIdx.x)};
    while (const int size = survivors.next(queue)) {
      budget -= size;
      if (budget < 0) return hand_back();
      uint32_t& own = queue[threadIdx.x];
      if (threadIdx.x < size) {
        own = corpus.row_at(corpus.quant_params[item.corpus_part], own, item.corpus.size);
      }
      __syncthreads();
      sum_pairs<kTerm, kLanes>(search, query, item.corpus, queue, size, sums);
      __syncthreads();
      Candidate<float> candidate[1] = {Candidate<float>::padding()};
      if (threadIdx.x < size && !search.is_excluded_self(slot.offset, own)) {
        candidate[0] = {
            search.rank(sums[threadIdx.x], query, search.corpus[item.corpus.begin + own]), own};
      }
      selector.offer(candidate);
    }
    if (list.is_last_round()) break;
    selector.tighten();
    list.start_last_round(
        Bounds(search, corpus.steps).threshold_from_rank(slot, selector.limit.rank));
  }
  selector.settle();
  for (int64_t column = threadIdx.x; column < search.k; column += blockDim.x) {
    search.output().write(item.output.begin + slot.offset, column, selector[column],
                          item.index_base);
  }
}

}  // namespace

void launch_set_thresholds(const FilterWork& work, SelectorBlock<float> block, Device device) {
  SharedMemoryKernel<set_thresholds_by_blocks, kMaxSelectorBlockBytes>::launch(
      work.chunk.slot_count(), block.threads, block.shared_bytes(), device, work);
}

void launch_rerank(const FilterWork& work, SelectorBlock<float> block, Device device) {
  visit_product_measure(work.search.metric, work.search.query.width, [&](auto term, auto lanes) {
    SharedMemoryKernel<rerank_by_blocks<term.value, lanes.value>, kMaxSelectorBlockBytes>::launch(
        work.chunk.slot_count(), block.threads, block.shared_bytes(), device, work);
  });
}

}  // namespace torch_knn::cuda
