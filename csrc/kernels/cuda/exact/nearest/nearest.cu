// After its scan, a block measures each query's best pair, and then whatever that does not rule
// out.

#include "kernels/cuda/core/instruction_sets.cuh"
#include "kernels/cuda/core/shared_memory.cuh"
#include "kernels/cuda/distance/measure.cuh"
#include "kernels/cuda/exact/nearest/scan.cuh"

namespace torch_knn::cuda::nearest {
namespace {

#if __CUDA_ARCH__ >= 800

struct Pair {
  uint16_t query;  // Both count within the task.
  uint16_t row;
};

// A candidate as one integer of the same order.
using Ranked = unsigned long long;

struct Shortlist {
  static constexpr int kCapacity = 4096;

  PackedQuery queries[kNearestQueries];
  Ranked nearest[kNearestQueries];
  uint32_t best_keys[kNearestQueries];
  float thresholds[kNearestQueries];
  Pair pairs[kCapacity];
  int size;  // Beyond the capacity, it has overflowed.

  __device__ void push(int query, int row) {
    const int place = atomicAdd(&size, 1);
    if (place < kCapacity)
      pairs[place] = {static_cast<uint16_t>(query), static_cast<uint16_t>(row)};
  }

  __device__ Candidate<float> nearest_of(int query) const {
    if (nearest[query] == kLargest<Ranked>) return Candidate<float>::padding();
    return {from_ordered_bits<float>(nearest[query] >> 32), static_cast<uint32_t>(nearest[query])};
  }
};

static_assert(sizeof(Shortlist) + (2 << 10) <= kNearestStaticBytes);

// Both count within the item.
__device__ Ranked ranked(const Search<float>& search, const Item& item, int64_t offset,
                         int64_t index, float rank) {
  const bool counts = !isnan(rank) && search.is_eligible(item, offset, index);
  return counts ? Ranked{ordered_bits(rank)} << 32 | index : kLargest<Ranked>;
}

// A team takes a pair.
template <Term kTerm, int kLanes>
__device__ __forceinline__ void measure_listed(const Search<float>& search, const Task& task,
                                               Shortlist& list) {
  const bool aligned = is_aligned(search.query) && is_aligned(search.corpus);
  const int size = list.size;
  for (int thread = threadIdx.x; (thread - lane_id()) / kLanes < size; thread += kThreads) {
    const Pair pair = list.pairs[min(thread / kLanes, size - 1)];
    const int64_t offset = task.queries.begin + pair.query;
    const int64_t index = task.rows.begin + pair.row;
    const TypedRow<float> query = search.query[task.item.query_begin + offset];
    const TypedRow<float> row = search.corpus[task.item.corpus.begin + index];
    const float sum = sum_of_pair<kTerm, kLanes>(query, row, search.query.width, aligned);
    if (thread % kLanes != 0 || thread / kLanes >= size) continue;
    atomicMin(list.nearest + pair.query,
              ranked(search, task.item, offset, index, search.rank(sum, query, row)));
  }
}

// A warp takes a few queries through the whole split, and reads each row once for them.
template <Term kTerm, int kLanes>
__device__ __noinline__ void measure_all(const Search<float>& search, const Task task,
                                         Shortlist& list) {
  constexpr int kQueries = 4;
  const bool aligned = is_aligned(search.query) && is_aligned(search.corpus);
  const int count = min(task.queries.size, int64_t{kNearestQueries});
  for (int first = threadIdx.x / kWarp * kQueries; first < count;
       first += kThreads / kWarp * kQueries) {
    const auto own = [&](int q) { return min(first + q, count - 1); };
    TypedRow<float> queries[kQueries];
#pragma unroll
    for (int q = 0; q < kQueries; ++q)
      queries[q] = search.query[task.item.query_begin + task.queries.begin + own(q)];
    for (int64_t place = lane_id(); place - lane_id() < task.rows.size; place += kWarp) {
      const int64_t index = task.rows.begin + min(place, task.rows.size - 1);
      const TypedRow<float> row = search.corpus[task.item.corpus.begin + index];
      float sums[kQueries];
      sums_of_tile<kTerm, kLanes>(queries, row, search.query.width, aligned, sums);
#pragma unroll
      for (int q = 0; q < kQueries; ++q) {
        const Ranked least = min_lanes(ranked(search, task.item, task.queries.begin + own(q), index,
                                              search.rank(sums[q], queries[q], row)));
        if (lane_id() == 0) atomicMin(list.nearest + own(q), least);
      }
    }
  }
}

// The highest of a thread's keys that is not infinite.
__device__ float finite_leader(const float (&keys)[Leaders::kKept]) {
  float leader = -kLargest<float>;
#pragma unroll
  for (const float key : keys) leader = key < Leaders::kMaxFinite ? fmaxf(leader, key) : leader;
  return leader;
}

__device__ float threshold_of(const Search<float>& search, const Shortlist& list, int query) {
  const PackedQuery& packed = list.queries[query];
  const float rank = list.nearest_of(query).rank;
  if (packed.state == QueryState::Excluded) return kNaN<float>;
  if (packed.state == QueryState::Unpackable || !isfinite(rank)) return -Leaders::kMaxFinite;
  Slot slot;
  slot.self_term = packed.self_term;
  slot.scale = packed.scale;
  const Fp16Bounds bounds(search, steps_for(Packing::Fp16, search.query.width));
  return fmaxf(bounds.threshold_from_rank(slot, rank), -Leaders::kMaxFinite);
}

// In the first round each query's best pair, and in the second the others that reach its threshold.
__device__ __forceinline__ void list_pairs(const Task& task, const Leaders& leaders, int round,
                                           Shortlist& list) {
#pragma unroll
  for (int q = 0; q < Leaders::kQueries; ++q) {
    const int query = Leaders::query(q);
    const auto is_best = [&](float key) { return ordered_bits(key) == list.best_keys[query]; };
    const auto is_due = [&](float key) {
      return round == 0 ? is_best(key) : Leaders::upper_score(key) >= list.thresholds[query];
    };
    // The last key stands for all of the thread's other rows.
    if (round > 0 && is_due(leaders.keys[q][Leaders::kKept - 1])) {
      for (int place = 0; Leaders::row_at(place) < task.rows.size; ++place)
        list.push(query, Leaders::row_at(place));
      continue;
    }
#pragma unroll
    for (const float key : leaders.keys[q]) {
      if (is_due(key) && (round == 0 || !is_best(key))) list.push(query, Leaders::row_of(key));
    }
  }
}

#endif

template <Term kTerm, int kLanes>
__global__ void __launch_bounds__(kHasMma ? kThreads : kWarp, 1)
    find_nearest(const __grid_constant__ Search<float> search,
                 const __grid_constant__ SelectPass<float> pass) {
#if __CUDA_ARCH__ >= 800
  __shared__ Shortlist list;
  // Blocks that run together share their rows in the cache.
  const unsigned per_item = ceil_div(search.items.output.max_size, kNearestQueries);
  const unsigned splits = pass.splits;
  const unsigned split = blockIdx.x / per_item % splits;
  const Item item = search.items[blockIdx.x / per_item / splits];
  const int64_t first_query = int64_t{blockIdx.x % per_item} * kNearestQueries;
  const unsigned panels = ceil_div(item.corpus.size, kPanelRows);
  const auto start_of = [&](unsigned which) {
    return min(int64_t{which * (panels / splits) + min(which, panels % splits)} * kPanelRows,
               item.corpus.size);
  };
  const Task task = {item,
                     {first_query, item.output.size - first_query},
                     {start_of(split), start_of(split + 1) - start_of(split)}};
  if (threadIdx.x < kNearestQueries) {
    list.nearest[threadIdx.x] = kLargest<Ranked>;
    list.best_keys[threadIdx.x] = 0;
  }

  Leaders leaders;
  Scanner(search, task).run(list.queries, leaders);
  const bool has_leaders = threadIdx.x < kScoringThreads;
#pragma unroll
  for (int q = 0; q < Leaders::kQueries; ++q) {
    const float leader = max_lanes<4>(finite_leader(leaders.keys[q]));
    if (has_leaders && lane_id() % 4 == 0 && leader > -Leaders::kMaxFinite &&
        list.queries[Leaders::query(q)].state == QueryState::Packed) {
      atomicMax(list.best_keys + Leaders::query(q), ordered_bits(leader));
    }
  }
#pragma unroll 1
  for (int round = 0; round < 2; ++round) {
    if (threadIdx.x == 0) list.size = 0;
    if (round > 0 && threadIdx.x < kNearestQueries)
      list.thresholds[threadIdx.x] = threshold_of(search, list, threadIdx.x);
    __syncthreads();
    if (has_leaders) list_pairs(task, leaders, round, list);
    __syncthreads();
    list.size <= Shortlist::kCapacity ? measure_listed<kTerm, kLanes>(search, task, list)
                                      : measure_all<kTerm, kLanes>(search, task, list);
    __syncthreads();
  }
  if (threadIdx.x < kNearestQueries && threadIdx.x < task.queries.size) {
    pass.write(item.output.begin + first_query + threadIdx.x, split, 0,
               list.nearest_of(threadIdx.x));
  }
#else
  __trap();
#endif
}

}  // namespace
}  // namespace torch_knn::cuda::nearest

namespace torch_knn::cuda {

void launch_nearest_search(const Search<float>& search, const SelectPass<float>& pass,
                           Device device) {
  const int64_t blocks = search.items.output.block_count(kNearestQueries) * pass.splits;
  const int64_t bytes = nearest_shared_bytes(steps_for(Packing::Fp16, search.query.width));
  visit_product_measure(search.metric, search.query.width, [&](auto term, auto lanes) {
    SharedMemoryKernel<nearest::find_nearest<term.value, lanes.value>, kAsMuchAsFits>::launch(
        blocks, nearest::kThreads, bytes, device, search, pass);
  });
}

}  // namespace torch_knn::cuda
