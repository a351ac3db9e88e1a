// One thread block a query, for a large k, or for wide rows and few queries.

#include "kernels/cuda/core/shared_memory.cuh"
#include "kernels/cuda/exact/filter/rerank.cuh"
#include "kernels/cuda/select/bands.cuh"
#include "kernels/cuda/select/near_kth_highest.cuh"

namespace torch_knn::cuda {
namespace {

struct KthHighestOfBlock {
  int* table;

  __device__ float operator()(const float* scores, int count, int k) const {
    return near_kth_highest([scores](int i) { return scores[i]; }, count, k, table);
  }
};

template <class T>
__global__ void __launch_bounds__(kMaxSelectorThreads<T>)
    set_thresholds_by_blocks(const __grid_constant__ FilterWork<T> work) {
  const float threshold = first_threshold(work, blockIdx.x, KthHighestOfBlock{own_bucket_table()});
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

// A query's measured pairs: the best in a selector, or for a larger k all of them in a list.
template <class T>
class BlockResults {
 public:
  __device__ BlockResults(int k, const MeasuredPairs<T>& measured)
      : measured_(measured), selector_(k), list_(measured.lists + blockIdx.x * measured.capacity) {}

  // The first `count` threads bring one each.
  __device__ __forceinline__ void add(Candidate<T> candidate, int count) {
    if (!measured_.lists) return selector_.offer({candidate});
    if (threadIdx.x < count) list_[size_ + threadIdx.x] = candidate;
    size_ += count;
  }

  // No neighbour has a higher one.
  __device__ T highest_rank() {
    if (!measured_.lists) {
      selector_.tighten();
      return selector_.limit.rank;
    }
    __syncthreads();
    return -near_kth_highest([list = list_](int i) { return __double2float_rd(-list[i].rank); },
                             size_, measured_.bands.k, block_selection::Buckets<T>::table());
  }

  __device__ void write(const Output<T>& output, int64_t row, int64_t index_base) {
    const auto write = [&output, row, index_base](int64_t column, Candidate<T> neighbor) {
      output.write(row, column, neighbor, index_base);
    };
    if (measured_.lists) return select_in_bands(measured_.bands, list_, size_, output.k, write);
    selector_.settle();
    for (int64_t column = threadIdx.x; column < output.k; column += blockDim.x)
      write(column, selector_[column]);
  }

 private:
  const MeasuredPairs<T>& measured_;
  BlockSelector<T> selector_;
  Candidate<T>* list_;
  int size_ = 0;
};

// In the list's present round.
__device__ int count_pairs(const Shortlist& list) {
  int count = 0;
  for (int i = threadIdx.x; i < list.size(); i += blockDim.x) count += __popc(list[i].bits);
  return block_selection::reduce(count, 0, [](int value) { return count_lanes(value); });
}

template <Term kTerm, int kLanes, class T>
__device__ __forceinline__ void rerank_slot(const FilterWork<T>& work,
                                            const MeasuredPairs<T>& measured, int64_t index) {
  const auto& [search, fallback, retry, pilot, scope, corpus, chunk] = work;
  __shared__ int64_t queue[kMaxSelectorThreads<T>];
  __shared__ T sums[kMaxSelectorThreads<T>];
  const Slot& slot = chunk.slots[index];
  if (slot.state == QueryState::Absent) return;
  const Item item = search.items[slot.item];
  const auto give_up = [&] {
    __syncthreads();
    if (threadIdx.x == 0) hand_on(work, index);
  };
  if (!Shortlist::is_complete(work, index)) return give_up();

  const TypedRow<T> query = search.query[item.query_begin + slot.offset];
  int64_t budget =
      min(pair_budget(work, item), measured.lists ? measured.capacity : kLargest<int64_t>);

  Shortlist list(search, chunk, index, pairs_needed(search),
                 KthHighestOfBlock{block_selection::Buckets<T>::table()});
  BlockResults<T> results(search.reachable_k(), measured);
#pragma unroll 1
  while (true) {
    budget -= count_pairs(list);
    if (budget < 0) return give_up();
    BlockSurvivors survivors = {list, static_cast<int>(threadIdx.x)};
    while (const int size = survivors.next(queue)) {
      int64_t& own = queue[threadIdx.x];
      if (threadIdx.x < size) own = corpus.indices[own];
      __syncthreads();
      sum_pairs<kTerm, kLanes>(search, query, item.corpus, queue, size, sums);
      __syncthreads();
      Candidate<T> candidate = Candidate<T>::padding();
      if (threadIdx.x < size && !search.is_excluded_self(slot.offset, own)) {
        candidate = {search.rank(sums[threadIdx.x], query, search.corpus[item.corpus.begin + own]),
                     static_cast<uint32_t>(own)};
      }
      results.add(candidate, size);
    }
    if (list.is_last_round()) break;
    // The limit is a pivot and no pair, so its ties all stay.
    const Candidate<T> limit = {results.highest_rank(),
                                static_cast<uint32_t>(item.corpus.size - 1)};
    list.start_last_round(threshold_from_neighbor(work, index, limit));
  }
  results.write(search.output(), item.output.begin + slot.offset, item.index_base);
}

template <Term kTerm, int kLanes, class T>
__global__ void __launch_bounds__(kMaxSelectorThreads<T>, 2)
    rerank_by_blocks(const __grid_constant__ FilterWork<T> work,
                     const __grid_constant__ MeasuredPairs<T> measured) {
#pragma unroll 1
  for (int64_t index = blockIdx.x; index < work.chunk.slot_count(); index += gridDim.x) {
    rerank_slot<kTerm, kLanes>(work, measured, index);
  }
}

}  // namespace

template <class T>
void launch_set_thresholds_by_blocks(const FilterWork<T>& work, int threads, Device device) {
  set_thresholds_by_blocks<<<work.chunk.slot_count(), threads, 0, device.stream>>>(work);
}

template <class T>
void launch_rerank_by_blocks(const FilterWork<T>& work, SelectorBlock<T> block,
                             const MeasuredPairs<T>& measured, Device device) {
  const int64_t blocks = measured.lists ? measured.blocks : work.chunk.slot_count();
  visit_filter_measure(work.search, [&](auto term, auto lanes) {
    SharedMemoryKernel<rerank_by_blocks<term.value, lanes.value, T>,
                       kMaxSelectorBlockBytes>::launch(blocks, block.threads, block.shared_bytes(),
                                                       device, work, measured);
  });
}

TORCH_KNN_INSTANTIATE(launch_set_thresholds_by_blocks);
TORCH_KNN_INSTANTIATE(launch_rerank_by_blocks);

}  // namespace torch_knn::cuda
