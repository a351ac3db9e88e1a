// One thread block a query, for a large k, or for wide rows and few queries.

#include "kernels/cuda/core/shared_memory.cuh"
#include "kernels/cuda/exact/filter/rerank.cuh"
#include "kernels/cuda/select/block_selector.cuh"

namespace torch_knn::cuda {
namespace {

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

template <class T>
__global__ void __launch_bounds__(kMaxSelectorThreads<T>)
    set_thresholds_by_blocks(const __grid_constant__ FilterWork<T> work) {
  const float threshold = first_threshold(work, blockIdx.x, near_kth_highest);
  if (threadIdx.x == 0) open_list(work.chunk, blockIdx.x, threshold);
}

// Hands out the packed positions of a round's hit masks, one a thread.
struct BlockSurvivors {
  const Shortlist& list;
  int cursor;
  HitMask hit_mask = {};

  // Fills the front of `queue`, and returns how much of it.
  __device__ int next(int64_t* queue) {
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
template <Term kTerm, int kLanes, class T>
__device__ __forceinline__ void sum_pairs(const Search<T>& search, TypedRow<T> query, Span corpus,
                                          const int64_t* indices, int size, T* sums) {
  const bool aligned = is_aligned(search.query) && is_aligned(search.corpus);
  for (int thread = threadIdx.x; (thread - lane_id()) / kLanes < size; thread += blockDim.x) {
    const int i = thread / kLanes;
    const TypedRow<T> row = search.corpus[corpus.begin + indices[min(i, size - 1)]];
    const T sum = sum_of_pair<kTerm, kLanes>(query, row, search.query.width, aligned);
    if (i < size && thread % kLanes == 0) sums[i] = sum;
  }
}

template <Term kTerm, int kLanes, class T>
__global__ void __launch_bounds__(kMaxSelectorThreads<T>, 2)
    rerank_by_blocks(const __grid_constant__ FilterWork<T> work) {
  const auto& [search, fallback, retry, pilot, scope, corpus, chunk] = work;
  __shared__ int64_t queue[kMaxSelectorThreads<T>];
  __shared__ T sums[kMaxSelectorThreads<T>];
  const int64_t index = blockIdx.x;
  const Slot& slot = chunk.slots[index];
  if (slot.state == QueryState::Absent) return;
  const Item item = search.items[slot.item];
  const auto give_up = [&] {
    __syncthreads();
    if (threadIdx.x == 0) hand_on(work, index);
  };
  if (!Shortlist::is_complete(work, index)) return give_up();

  const TypedRow<T> query = search.query[item.query_begin + slot.offset];
  int64_t budget = pair_budget(work, item);

  Shortlist list(search, chunk, index, pairs_needed(search), near_kth_highest);
  BlockSelector<T> selector(search.reachable_k());
#pragma unroll 1
  while (true) {
    BlockSurvivors survivors = {list, static_cast<int>(threadIdx.x)};
    while (const int size = survivors.next(queue)) {
      budget -= size;
      if (budget < 0) return give_up();
      int64_t& own = queue[threadIdx.x];
      if (threadIdx.x < size) own = corpus.indices[own];
      __syncthreads();
      sum_pairs<kTerm, kLanes>(search, query, item.corpus, queue, size, sums);
      __syncthreads();
      Candidate<T> candidate[1] = {Candidate<T>::padding()};
      if (threadIdx.x < size && !search.is_excluded_self(slot.offset, own)) {
        candidate[0] = {
            search.rank(sums[threadIdx.x], query, search.corpus[item.corpus.begin + own]),
            static_cast<uint32_t>(own)};
      }
      selector.offer(candidate);
    }
    if (list.is_last_round()) break;
    selector.tighten();
    // The limit is a pivot and no pair, so its ties all stay.
    const Candidate<T> limit = {selector.limit.rank, static_cast<uint32_t>(item.corpus.size - 1)};
    list.start_last_round(threshold_from_neighbor(work, index, limit));
  }
  selector.settle();
  for (int64_t column = threadIdx.x; column < search.k; column += blockDim.x) {
    search.output().write(item.output.begin + slot.offset, column, selector[column],
                          item.index_base);
  }
}

}  // namespace

template <class T>
void launch_set_thresholds_by_blocks(const FilterWork<T>& work, SelectorBlock<T> block,
                                     Device device) {
  SharedMemoryKernel<set_thresholds_by_blocks<T>, kMaxSelectorBlockBytes>::launch(
      work.chunk.slot_count(), block.threads, block.shared_bytes(), device, work);
}

template <class T>
void launch_rerank_by_blocks(const FilterWork<T>& work, SelectorBlock<T> block, Device device) {
  visit_filter_measure(work.search, [&](auto term, auto lanes) {
    SharedMemoryKernel<rerank_by_blocks<term.value, lanes.value, T>,
                       kMaxSelectorBlockBytes>::launch(work.chunk.slot_count(), block.threads,
                                                       block.shared_bytes(), device, work);
  });
}

TORCH_KNN_INSTANTIATE(launch_set_thresholds_by_blocks);
TORCH_KNN_INSTANTIATE(launch_rerank_by_blocks);

}  // namespace torch_knn::cuda
