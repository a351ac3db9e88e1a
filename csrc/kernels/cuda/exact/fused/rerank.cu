// A thread block takes a query. It measures the best rows of the most promising sets, and then
// whatever their k-th distance does not rule out.

#include "kernels/cuda/distance/measure.cuh"
#include "kernels/cuda/exact/fallback.cuh"
#include "kernels/cuda/exact/fused/bounds.cuh"
#include "kernels/cuda/select/kth_highest.cuh"
#include "kernels/cuda/select/selector.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = 512;
// Neighbours may each fill a set.
constexpr int kQueueRows = 2 * kMaxFusedK * kFusedSetRows;

struct Queue {
  int size;
  uint32_t rows[kQueueRows];
  float ranks[kThreads];

  __device__ void push(int64_t row) {
    const int place = atomicAdd(&size, 1);
    if (place < kQueueRows) rows[place] = row;
  }
};

// Calls visit(set, keys) for this thread's sets, with several loads in flight.
template <class Visit>
__device__ __forceinline__ void for_each_set(const FusedWork& work, Visit visit) {
  constexpr int kLoads = 16;
  const SetKeys* keys = work.keys + blockIdx.x * work.sets;
  for (int64_t first = threadIdx.x; first < work.sets; first += kLoads * kThreads) {
    SetKeys loaded[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      loaded[i] = first + i * kThreads < work.sets ? keys[first + i * kThreads] : SetKeys{};
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) visit(first + i * kThreads, loaded[i]);
  }
}

// The first warp's selector gets the rows.
template <Term kTerm, class AnySelector>
__device__ __forceinline__ void measure(const Search<float>& search, Queue& queue,
                                        AnySelector& selector, const SelectorSpace<float>& space) {
  constexpr int kLineBytes = 128;
  const Item item = search.items[0];
  const TypedRow<float> query = search.query[blockIdx.x];
  const int64_t width = search.query.width;
  const bool aligned = is_aligned(search.query) && is_aligned(search.corpus);
  TypedRows<float> corpus = search.corpus;
  corpus.inverse_norms = nullptr;
  for (int first = 0; first < queue.size; first += kThreads) {
    const int size = min(queue.size - first, kThreads);
    for (int thread = threadIdx.x; (thread - lane_id()) / kTeamLanes < size; thread += kThreads) {
      const int i = min(thread / kTeamLanes, size - 1);
      const int64_t index = queue.rows[first + i];
      TypedRow<float> row = corpus[index];
      for (int byte = thread % kTeamLanes * kLineBytes; byte < width * corpus.value_bytes;
           byte += kTeamLanes * kLineBytes) {
        ptx::prefetch_l1(static_cast<const char*>(row.data) + byte);
      }
      if (kTerm == Term::UnitDifference)
        row.inverse_norm = inverse_norm<kTeamLanes>(row, width, true);
      const float sum = sum_of_pair<kTerm, kTeamLanes>(query, row, width, aligned);
      if (thread != i * kTeamLanes) continue;
      queue.ranks[i] =
          search.is_eligible(item, blockIdx.x, index) ? search.rank(sum, query, row) : kNaN<float>;
    }
    __syncthreads();
    for (int i = threadIdx.x; threadIdx.x < kWarp && i - lane_id() < size; i += kWarp) {
      selector.offer(i < size ? Candidate<float>{queue.ranks[i], queue.rows[first + i]}
                              : Candidate<float>::padding(),
                     space);
    }
    __syncthreads();
  }
}

template <Term kTerm>
__global__ void __launch_bounds__(kThreads)
    rerank_sets(const __grid_constant__ FusedWork work, const SelectorSpace<float> space) {
  const Search<float>& search = work.search;
  const FusedQuery query = work.queries[blockIdx.x];
  __shared__ Queue queue;
  __shared__ float threshold;
  const auto give_up = [&] {
    if (threadIdx.x == 0) list_for_fallback(work.search, work.fallback, 0, blockIdx.x);
  };
  if (query.state == QueryState::Unpackable) return give_up();
  auto selector = LaneSelector<float, kMaxFusedK / kWarp>::create(space, 0, 1);

  if (query.state == QueryState::Packed) {
    const uint32_t least_infinite = ordered_bits(kInfinity<float>);
    uint32_t best = 0;
    for_each_set(work, [&](int64_t, SetKeys keys) {
      best = max(best, keys.best < least_infinite ? keys.best : 0);
    });
    queue.ranks[threadIdx.x] = from_ordered_bits<float>(best);
    __syncthreads();
    if (threadIdx.x < kWarp) {
      const float kth = kth_highest(queue.ranks, kThreads, pairs_needed(search));
      if (threadIdx.x == 0) threshold = kth;
    }
    // Excluded rows have keys just above that of -inf.
    const uint32_t least_finite = key_above(-kInfinity<float>) + kFusedSetRows;
    uint32_t measured = UINT32_MAX;  // The best rows of the sets from this key on are done.
#pragma unroll 1
    for (int round = 0; round < 2; ++round) {
      if (threadIdx.x == 0) queue.size = 0;
      __syncthreads();
      const uint32_t least = max(ordered_bits(threshold), least_finite);
      for_each_set(work, [&](int64_t set, SetKeys keys) {
        if (keys.best < least) return;
        const int64_t first = set * kFusedSetRows;
        const int64_t own = first + keys.best % kFusedSetRows;
        if (keys.best < measured) queue.push(own);
        if (round == 0 || keys.second < least) return;
        for (int64_t row = first; row < min(first + kFusedSetRows, work.search.corpus.rows);
             ++row) {
          if (row != own) queue.push(row);
        }
      });
      measured = least;
      __syncthreads();
      if (queue.size > kQueueRows) return give_up();
      measure<kTerm>(search, queue, selector, space);
      if (threadIdx.x == 0) threshold = FusedBounds(work).threshold(query, selector.limit.rank);
      __syncthreads();
    }
  }
  if (threadIdx.x < kWarp) write_selection(selector, search.output(), blockIdx.x, 0);
}

}  // namespace

void launch_fused_rerank(const FusedWork& work, Device device) {
  const Search<float>& search = work.search;
  visit_product_term(search.metric, [&](auto term) {
    rerank_sets<term.value>
        <<<search.query.rows, kThreads, 0, device.stream>>>(work, SelectorSpace<float>(search));
  });
}

}  // namespace torch_knn::cuda
