// After its scan, a block measures each query's best pair, and then whatever that does not rule
// out.

#include "kernels/cuda/core/instruction_sets.cuh"
#include "kernels/cuda/core/shared_memory.cuh"
#include "kernels/cuda/distance/measure.cuh"
#include "kernels/cuda/exact/nearest/scan.cuh"
#include "kernels/cuda/exact/zero_query.cuh"

namespace torch_knn::cuda::nearest {
namespace {

#if __CUDA_ARCH__ >= 800

// Those that a zero query tries. One that takes part and is finite settles it.
constexpr int kFirstRows = 4;

struct Pair {
  uint16_t query;  // Both count within the task.
  uint16_t row;
};

// A candidate as one integer of the same order.
using Ranked = unsigned long long;

struct Shortlist {
  static constexpr int kCapacity = 4096;

  Task task;
  PackedQuery queries[kTileRows];
  Ranked nearest[kTileRows];
  uint32_t best_keys[kTileRows];
  float thresholds[kTileRows];
  Pair pairs[kCapacity];
  int size;  // Beyond the capacity, it has overflowed.
  // The queries that the first measurement did not settle.
  int is_open[kTileRows];
  uint8_t open[kTileRows];
  int open_count;
  float most_bias;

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

static_assert(sizeof(Shortlist) + (1 << 10) <= kNearestStaticBytes);

// Both count within the task.
__device__ void offer(const Search<float>& search, Shortlist& list, int query, int row, float sum) {
  const Task& task = list.task;
  const int64_t index = task.rows.begin + row;
  const int64_t query_row = task.item.query_begin + task.queries.begin + query;
  const int64_t corpus_row = task.item.corpus.begin + index;
  const float rank = search.rank(sum, search.query[query_row], search.corpus[corpus_row]);
  const Ranked ranked = Ranked{ordered_bits(rank)} << 32 | index;
  if (!isnan(rank) && search.corpus_labels.takes_part(corpus_row)) {
    atomicMin(list.nearest + query, ranked);
  }
}

// A team sums a few pairs in turn, and then each of its lanes offers one.
template <Term kTerm, int kLanes, bool kNarrow>
__device__ __forceinline__ void measure_listed(const Search<float>& search, Shortlist& list) {
  constexpr int kTeams = kThreads / kLanes;
  const Task& task = list.task;
  const bool aligned = is_aligned(search.query) && is_aligned(search.corpus);
  const int size = list.size;
  const int team = threadIdx.x / kLanes;
  const int member = threadIdx.x % kLanes;
  for (int first = 0; first < size; first += kThreads) {
    float own = 0;
#pragma unroll 1
    for (int turn = 0; turn < kLanes && first + turn * kTeams + team - lane_id() / kLanes < size;
         ++turn) {
      const Pair pair = list.pairs[min(first + turn * kTeams + team, size - 1)];
      const float sum = sum_of_pair<kTerm, kLanes>(
          search.query.at<kNarrow>(task.item.query_begin + task.queries.begin + pair.query),
          search.corpus.at<kNarrow>(task.item.corpus.begin + task.rows.begin + pair.row),
          search.query.width, aligned);
      if (turn == member) own = sum;
    }
    const int place = first + member * kTeams + team;
    if (place < size) offer(search, list, list.pairs[place].query, list.pairs[place].row, own);
    __syncwarp();
  }
}

// A warp takes a few open queries through a share of the split, and reads each row once for them.
template <Term kTerm, int kLanes, bool kNarrow>
__device__ __noinline__ void measure_all(const Search<float>& search, Shortlist& list) {
  constexpr int kQueries = 4;
  const Task& task = list.task;
  const bool aligned = is_aligned(search.query) && is_aligned(search.corpus);
  const int count = list.open_count;
  const int groups = ceil_div(count, kQueries);
  const int shares = max(kThreads / kWarp / groups, 1);
  const int rows = task.rows.size;
  for (int turn = threadIdx.x / kWarp; turn < groups * shares; turn += kThreads / kWarp) {
    const auto query_at = [&](int q) {
      return list.open[min(turn / shares * kQueries + q, count - 1)];
    };
    decltype(search.query.at<kNarrow>(0)) queries[kQueries];
#pragma unroll
    for (int q = 0; q < kQueries; ++q)
      queries[q] =
          search.query.at<kNarrow>(task.item.query_begin + task.queries.begin + query_at(q));
    uint32_t best_bits[kQueries] = {UINT32_MAX, UINT32_MAX, UINT32_MAX, UINT32_MAX};
    int best_rows[kQueries] = {};
    for (int place = turn % shares * kWarp + lane_id(); place - lane_id() < rows;
         place += shares * kWarp) {
      const int row = min(place, rows - 1);
      const auto own = search.corpus.at<kNarrow>(task.item.corpus.begin + task.rows.begin + row);
      const bool takes_part =
          search.corpus_labels.takes_part(task.item.corpus.begin + task.rows.begin + row);
      float sums[kQueries];
      sums_of_tile<kTerm, kLanes>(queries, own, search.query.width, aligned, sums);
#pragma unroll
      for (int q = 0; q < kQueries; ++q) {
        const float rank = search.rank(sums[q], queries[q], own);
        const uint32_t bits = isnan(rank) || !takes_part ? UINT32_MAX : ordered_bits(rank);
        if (bits < best_bits[q]) {
          best_bits[q] = bits;
          best_rows[q] = row;
        }
      }
    }
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      const Ranked least = min_lanes(Ranked{best_bits[q]} << 32 | (task.rows.begin + best_rows[q]));
      if (lane_id() == 0 && least >> 32 != UINT32_MAX) atomicMin(list.nearest + query_at(q), least);
    }
  }
}

// The highest of the keys that is not infinite.
__device__ float finite_leader(Leaders::Three keys) {
  const auto finite = [](float key) { return key < Leaders::kMaxFinite ? key : -kLargest<float>; };
  return fmaxf(finite(keys.best), fmaxf(finite(keys.second), finite(keys.third)));
}

__device__ float threshold_of(const Search<float>& search, const Shortlist& list, int query,
                              bool is_zero) {
  const PackedQuery& packed = list.queries[query];
  const float rank = list.nearest_of(query).rank;
  if (packed.state == QueryState::Excluded || (is_zero && isfinite(rank))) return kNaN<float>;
  if (packed.state == QueryState::Unpackable || !isfinite(rank)) return -Leaders::kMaxFinite;
  Slot slot;
  slot.self_term = packed.self_term;
  slot.scale = packed.scale;
  const Fp16Bounds bounds(search, steps_for(Packing::Fp16, search.query.width));
  const float best = Leaders::lower_score(from_ordered_bits<float>(list.best_keys[query]));
  return fmaxf(fmaxf(bounds.threshold_from_rank(slot, rank),
                     bounds.threshold_from_afar(slot, best, list.most_bias)),
               -Leaders::kMaxFinite);
}

// The pairs that reach the query's threshold, but for the one that was measured.
__device__ __noinline__ void list_rivals(int query, Leaders::Three keys, Shortlist& list) {
  const auto reaches = [&](float key) {
    return Leaders::upper_score(key) >= list.thresholds[query];
  };
  if (atomicExch(list.is_open + query, 1) == 0) list.open[atomicAdd(&list.open_count, 1)] = query;
  // The third key stands for all of the thread's other rows.
  if (reaches(keys.third)) {
    for (int place = 0; Leaders::row_at(place) < list.task.rows.size; ++place) {
      list.push(query, Leaders::row_at(place));
    }
    return;
  }
  for (const float key : {keys.best, keys.second}) {
    if (reaches(key) && ordered_bits(key) != list.best_keys[query])
      list.push(query, Leaders::row_of(key));
  }
}

// Blocks that run together share their rows in the cache.
__device__ Task task_of_block(const Search<float>& search, unsigned splits) {
  const unsigned per_item = ceil_div(search.items.output.max_size, kTileRows);
  const unsigned split = blockIdx.x / per_item % splits;
  const Item item = search.items[blockIdx.x / per_item / splits];
  const int64_t first_query = int64_t{blockIdx.x % per_item} * kTileRows;
  const unsigned panels = ceil_div(item.corpus.size, kTileRows);
  const auto start_of = [&](unsigned which) {
    return min(int64_t{which * (panels / splits) + min(which, panels % splits)} * kTileRows,
               item.corpus.size);
  };
  return {item,
          {first_query, min(item.output.size - first_query, int64_t{kTileRows})},
          {start_of(split), start_of(split + 1) - start_of(split)},
          split};
}

#endif

template <Term kTerm, int kLanes, bool kNarrow>
__global__ void __launch_bounds__(kHasMma ? kThreads : kWarp, 1)
    find_nearest(const __grid_constant__ Search<float> search,
                 const __grid_constant__ SelectPass<float> pass) {
#if __CUDA_ARCH__ >= 800
  __shared__ Shortlist list;
  const bool has_query = threadIdx.x < kTileRows;
  if (has_query) {
    list.nearest[threadIdx.x] = kLargest<Ranked>;
    list.best_keys[threadIdx.x] = list.is_open[threadIdx.x] = 0;
  }
  if (threadIdx.x == 0) {
    list.task = task_of_block(search, pass.splits);
    list.size = list.open_count = 0;
    list.most_bias = usual_most_bias(search.corpus.width);
  }
  __syncthreads();

  const Leaders leaders = Scanner(search, list.task).run(list.queries, &list.most_bias);
  float finite[Leaders::kQueries];
#pragma unroll
  for (int q = 0; q < Leaders::kQueries; ++q) {
    finite[q] = finite_leader(leaders.keys[q]);
    const float leader = max_lanes<4>(finite[q]);
    if (lane_id() % 4 == 0 && leader > -Leaders::kMaxFinite &&
        list.queries[Leaders::query(q)].state == QueryState::Packed) {
      atomicMax(list.best_keys + Leaders::query(q), ordered_bits(leader));
    }
  }
  __syncthreads();
#pragma unroll
  for (int q = 0; q < Leaders::kQueries; ++q) {
    if (ordered_bits(finite[q]) == list.best_keys[Leaders::query(q)])
      list.push(Leaders::query(q), Leaders::row_of(finite[q]));
  }
  const Task& task = list.task;
  const bool is_zero =
      has_query && list.queries[threadIdx.x].state == QueryState::Unpackable &&
      ties_with_all(search.metric.kind,
                    search.query[task.item.query_begin + task.queries.begin + threadIdx.x],
                    search.query.width);
  for (int row = 0; is_zero && row < min(task.rows.size, int64_t{kFirstRows}); ++row)
    list.push(threadIdx.x, row);
#pragma unroll 1
  for (int round = 0;; ++round) {
    __syncthreads();
    if (list.size > Shortlist::kCapacity) break;
    measure_listed<kTerm, kLanes, kNarrow>(search, list);
    __syncthreads();
    if (round > 0) break;
    if (threadIdx.x == 0) list.size = 0;
    if (has_query) list.thresholds[threadIdx.x] = threshold_of(search, list, threadIdx.x, is_zero);
    __syncthreads();
#pragma unroll
    for (int q = 0; q < Leaders::kQueries; ++q) {
      const int query = Leaders::query(q);
      const Leaders::Three keys = leaders.keys[q];
      const float rival =
          ordered_bits(keys.best) == list.best_keys[query] ? keys.second : keys.best;
      if (Leaders::upper_score(rival) >= list.thresholds[query]) list_rivals(query, keys, list);
    }
  }
  if (list.size > Shortlist::kCapacity) {
    measure_all<kTerm, kLanes, kNarrow>(search, list);
    __syncthreads();
  }
  if (threadIdx.x < task.queries.size) {
    pass.write(task.item.output.begin + task.queries.begin + threadIdx.x, task.split, 0,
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
  const int64_t blocks = search.items.output.block_count(kTileRows) * pass.splits;
  const int64_t bytes = nearest_shared_bytes(steps_for(Packing::Fp16, search.query.width));
  visit_product_measure(search.metric, search.query.width, [&](auto term, auto lanes) {
    visit_narrowness(search, [&](auto narrow) {
      SharedMemoryKernel<nearest::find_nearest<term.value, lanes.value, narrow.value>,
                         kAsMuchAsFits>::launch(blocks, nearest::kThreads, bytes, device, search,
                                                pass);
    });
  });
}

}  // namespace torch_knn::cuda
