#include "kernels/cuda/core/shared_memory.cuh"
#include "kernels/cuda/index/ivf/measure.cuh"
#include "kernels/cuda/select/kth_highest.cuh"

namespace torch_knn::cuda {
namespace {

using ivf::ListSearch;

// Gathers places until they fill the warp, and then measures them.
template <PlacedRows kRows, class AnySelector>
struct PlaceQueue {
  const ListSearch& search;
  const SelectorSpace<ivf::ById>& space;
  int64_t query;
  ListPlace* queue;  // Room for two warpfuls.
  AnySelector selector;
  int size = 0;

  __device__ __forceinline__ void push(bool has_one, ListPlace place) {
    push_lanes(queue, size, has_one, place);
    if (size >= kWarp) measure_last(kWarp);
  }

  __device__ __forceinline__ void measure_last(int count) {
    __syncwarp();
    size -= count;
    const ListPlace place = lane_id() < count ? queue[size + lane_id()] : ListPlace{-1, 0};
    __syncwarp();
    selector.offer(measure_place<kRows>(search, query, place), space);
    selector.tighten(space);
  }

  // Rows of one set, from `first` in steps of `step`, but for those with the two marks.
  __device__ __forceinline__ void push_rows(bool wanted, int set, int parts, int64_t first,
                                            int step, uint32_t not_this, uint32_t nor_this) {
    const int list =
        wanted ? search.probes[query * search.n_probe + set / (parts * kSetsPerPart)] : -1;
    const ivf::ListRows rows = search.store.rows_of(list);
    for (int64_t i = first;; i += step) {
      const int64_t row = row_of_set(set % (parts * kSetsPerPart), parts, i);
      if (!__any_sync(kAllLanes, row < rows.size)) break;
      push(row < rows.size && i % kMarks != not_this && i % kMarks != nor_this,
           {static_cast<int32_t>(row < rows.size ? rows.slot(row) : -1), list});
    }
  }

  __device__ float threshold() const {
    const float limit = selector.limit.rank;
    const float score = search.metric == Metric::Euclidean     ? limit / -2 * limit
                        : search.metric == Metric::SqEuclidean ? limit / -2
                                                               : -limit;
    return fminf(fmaxf(score, kLeastScore), kUnbounded);
  }
};

// A score that `wanted` sets reach, and few more. Any cut is correct.
__device__ float first_cut(const float* scores, int count, int64_t wanted) {
  const float cut = wanted <= 20    ? kth_highest_holding<6, true>(scores, count, wanted)
                    : wanted <= 256 ? kth_highest_holding<24, true>(scores, count, wanted)
                                    : kth_highest(scores, min(int64_t{count}, 64 * wanted), wanted);
  return fmaxf(cut, kLeastScore);
}

// The best rows of the k best sets come first. Their true k-th distance then rules out most other
// rows, and last come the few sets whose third score still reaches it. Those take long, so a
// block is one warp, which keeps no other waiting.
template <PlacedRows kRows, class AnySelector>
__global__ void __launch_bounds__(kWarp, 16)
    rerank_lists(const __grid_constant__ ListSearch search, const ListScan scan,
                 const SelectorSpace<ivf::ById> space) {
  enum Round { kBest, kRunnersUp, kWholeSets };
  constexpr int kLoadsInFlight = 8;
  __shared__ ListPlace places[2 * kWarp];
  __shared__ int32_t sets[(kLoadsInFlight + 1) * kWarp];
  const int lane = lane_id();
  for (int64_t query = blockIdx.x; query < search.query.rows; query += gridDim.x) {
    PlaceQueue<kRows, AnySelector> shortlist = {search, space, query, places,
                                                AnySelector::create(space, 0, 1)};
    const int count = search.probes_of(query) * scan.sets();
    if (search.continues && count == 0) continue;
    offer_earlier_matches(shortlist.selector, space, search, query);
    const int64_t first = count > 0 ? scan.first_scored(query, search.n_probe) : 0;
    const float* best = scan.best + first * scan.sets();
    const RunnersUp* runners_up = scan.runners_up + first * scan.sets();
    // A row that spills may be the best of two sets.
    const int64_t wanted = (space.k + (search.first_own_id >= 0)) * (search.visits ? 2L : 1L);
    const float cut = first_cut(best, count, wanted);

    bool has_crowded_sets = false;
#pragma unroll 1
    for (int round = kBest; round < kWholeSets + has_crowded_sets; ++round) {
      // Sets that reach the threshold queue up too, so that a warpful is looked into at once.
      int waiting = 0;
      for (int next = 0; next < count || waiting > 0;) {
        const float threshold = round == kBest ? cut : shortlist.threshold();
        if (next < count && waiting < kWarp) {
          float scores[kLoadsInFlight];
#pragma unroll
          for (int j = 0; j < kLoadsInFlight; ++j) {
            const int set = next + j * kWarp + lane;
            scores[j] = set < count ? best[set] : kNaN<float>;
          }
#pragma unroll
          for (int j = 0; j < kLoadsInFlight; ++j) {
            push_lanes(sets, waiting, scores[j] >= threshold, next + j * kWarp + lane);
          }
          next += kLoadsInFlight * kWarp;
          continue;
        }
        __syncwarp();
        const int taken = min(waiting, kWarp);
        waiting -= taken;
        const int set = sets[waiting + min(lane, taken - 1)];
        __syncwarp();
        const RunnersUp others = runners_up[set];
        const uint32_t marks[2] = {__float_as_uint(others.second) % kMarks,
                                   __float_as_uint(others.third) % kMarks};
        unsigned crowded = __ballot_sync(kAllLanes, lane < taken && others.third >= threshold);
        has_crowded_sets |= round == kRunnersUp && crowded != 0;
        if (round == kWholeSets) {
          for (; crowded != 0; crowded &= crowded - 1) {
            const auto its = [&](auto own) {
              return __shfl_sync(kAllLanes, own, __ffs(crowded) - 1);
            };
            shortlist.push_rows(its(others.third) >= shortlist.threshold(), its(set), scan.parts,
                                lane, kWarp, its(marks[0]), its(marks[1]));
          }
          continue;
        }
        const bool is_wanted[2] = {
            round == kBest || best[set] < cut,
            round == kRunnersUp && others.second >= threshold && marks[1] != marks[0]};
#pragma unroll 1
        for (int i = 0; i <= round; ++i) {
          shortlist.push_rows(lane < taken && (i ? is_wanted[1] : is_wanted[0]), set, scan.parts,
                              i ? marks[1] : marks[0], kMarks, kMarks, kMarks);
        }
      }
      if (shortlist.size > 0) shortlist.measure_last(shortlist.size);
      shortlist.selector.settle(space);
    }
    write_matches(shortlist.selector, search, query);
    if (scan.crowded_queries && has_crowded_sets && lane == 0) atomicAdd(scan.crowded_queries, 1);
  }
}

template <class AnySelector>
void launch(const ListSearch& search, const ListScan& scan, const ListGrid& grid,
            int64_t shared_bytes, Device device) {
  visit_either<PlacedRows::Floats, PlacedRows::Codes>(
      search.store.storage == ivf::Storage::Float32, [&](auto rows) {
        SharedMemoryKernel<rerank_lists<rows.value, AnySelector>, kSelectorSharedBytes>::launch(
            grid.blocks * kSelectorWarps, kWarp, shared_bytes, device, search, scan, grid.space);
      });
}

}  // namespace

void launch_list_rerank(const ListSearch& search, const ListScan& scan, const ListGrid& grid,
                        Device device) {
  // Nearly every row that is offered enters, and past a warpful sorting beats inserting them.
  if (grid.space.k <= kWarp) {
    launch<LaneSelector<ivf::ById, 1>>(search, scan, grid, 0, device);
  } else {
    launch<Selector<ivf::ById>>(search, scan, grid, grid.space.shared_bytes(1), device);
  }
}

}  // namespace torch_knn::cuda
