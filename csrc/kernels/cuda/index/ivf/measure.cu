#include "kernels/cuda/core/features.cuh"
#include "kernels/cuda/distance/measure.cuh"
#include "kernels/cuda/index/ivf/coded_row.cuh"
#include "kernels/cuda/index/ivf/measure.h"
#include "kernels/cuda/select/kth_highest.cuh"
#include "kernels/cuda/select/selector.cuh"

namespace torch_knn::cuda {
namespace {

using ivf::ListSearch;
using ivf::Match;

constexpr int kThreads = kListWarps * kWarp;

struct alignas(8) Place {
  int32_t slot;  // Negative for none.
  int32_t list;
};

template <Term kTerm, int kLanes>
__device__ __forceinline__ float distance_to(const ListSearch& search, Row<float> query,
                                             Place place) {
  const ivf::Store& store = search.store;
  const bool aligned = is_aligned(search);
  if (store.storage == ivf::Storage::Float32) {
    const Row<float> row =
        place.slot < 0 ? query
                       : Row<float>{store.values(place.slot), store.inverse_norm(place.slot)};
    float sum[1];
    sums_of_tile<kTerm, kLanes>(&query, row, store.width, aligned, sum);
    return distance_from_sum(search.metric, sum[0], query, row, store.width);
  }
  float distance = 0;
#pragma unroll 1
  for (int r = 0; r < kLanes; ++r) {
    const int slot = max(__shfl_sync(kAllLanes, place.slot, r, kLanes), 0);
    const CodedRow row = {&store, slot, __shfl_sync(kAllLanes, place.list, r, kLanes),
                          store.inverse_norm(slot)};
    const float sum = sum_of_pair<kTerm, kLanes>(query, row, store.width, aligned);
    if (threadIdx.x % kLanes == r) {
      distance = ivf::decoded_distance(search.metric, sum, query, row.inverse_norm);
    }
  }
  return distance;
}

template <Term kTerm>
__device__ __forceinline__ float distance_to(const ListSearch& search, Row<float> query,
                                             Place place) {
  return search.store.width <= kMaxOneLaneWidth
             ? distance_to<kTerm, 1>(search, query, place)
             : distance_to<kTerm, kTeamLanes>(search, query, place);
}

// Each lane passes a place of its own. One copy of this serves every kernel and every metric.
__device__ __noinline__ Match measure(const ListSearch& search, int64_t query, Place place) {
  const int64_t id = place.slot < 0 ? -1 : __ldg(search.store.ids + place.slot);
  if (!search.allows(query, id)) place = {-1, 0};
  if (!__any_sync(kAllLanes, place.slot >= 0)) return Match::padding();
  const Row<float> row = search.query[query];
  float distance;
  if (search.metric == Metric::InnerProduct) {
    distance = distance_to<Term::Product>(search, row, place);
  } else if (search.metric == Metric::Cosine) {
    distance = distance_to<Term::UnitDifference>(search, row, place);
  } else {
    distance = distance_to<Term::Difference>(search, row, place);
  }
  return place.slot < 0 ? Match::padding() : Match{distance, static_cast<uint32_t>(place.slot), id};
}

template <class AnySelector>
__device__ void write_matches(const AnySelector& selector, const ListSearch& search,
                              int64_t query) {
  const ivf::Matches& output = search.output;
  const bool is_finite = __all_sync(kAllLanes, search.query.is_finite(query, lane_id(), kWarp));
  for (int64_t column = lane_id(); column < output.k; column += kWarp) {
    Match match = selector[column];
    if (!is_finite) match.rank = kNaN<float>;
    output.write(query, column, match);
  }
  __syncwarp();
}

template <class AnySelector>
__device__ void offer_earlier_matches(AnySelector& selector, const SelectorSpace<ivf::ById>& space,
                                      const ListSearch& search, int64_t query) {
  for (int64_t first = 0; search.continues && first < space.k; first += kWarp) {
    selector.offer(search.output.read(query, first + lane_id()), space);
  }
  selector.settle(space);
}

// Gathers places until they fill the warp, and then measures them.
template <class AnySelector>
struct Shortlist {
  const ListSearch& search;
  const SelectorSpace<ivf::ById>& space;
  int64_t query;
  Place* queue;  // Room for two warpfuls.
  AnySelector selector;
  int size = 0;

  __device__ __forceinline__ void push(bool has_one, Place place) {
    const unsigned votes = __ballot_sync(kAllLanes, has_one);
    if (has_one) queue[size + votes_before(votes)] = place;
    size += __popc(votes);
    if (size >= kWarp) measure_last(kWarp);
  }

  __device__ __forceinline__ void measure_last(int count) {
    __syncwarp();
    size -= count;
    const Place place = lane_id() < count ? queue[size + lane_id()] : Place{-1, 0};
    __syncwarp();
    selector.offer(measure(search, query, place), space);
    selector.tighten(space);
  }

  // Rows of one set, from `first` in steps of `step`, but for those with the two marks.
  __device__ __forceinline__ void push_rows(bool wanted, int set, int parts, int64_t first,
                                            int step, uint32_t not_this, uint32_t nor_this) {
    const int list =
        wanted ? search.probes[query * search.n_probe + set / (parts * kSetsPerPart)] : -1;
    const Span rows = search.store.span(list);
    for (int64_t i = first;; i += step) {
      const int64_t row = row_of_set(set % (parts * kSetsPerPart), parts, i);
      if (!__any_sync(kAllLanes, row < rows.size)) break;
      push(row < rows.size && i % kMarks != not_this && i % kMarks != nor_this,
           {static_cast<int32_t>(rows.begin + row), list});
    }
  }

  __device__ float threshold() const {
    return fminf(fmaxf(-selector.limit.rank, kLeastScore), kUnbounded);
  }
};

// The best rows of the k best sets come first. Their true k-th distance then rules out most other
// rows, and last come the few sets whose third score still reaches it.
template <class AnySelector>
__global__ void __launch_bounds__(kThreads, 4)
    rerank_lists(const __grid_constant__ ListSearch search, const ListScan scan,
                 const SelectorSpace<ivf::ById> space) {
  enum Round { kBest, kRunnersUp, kWholeSets };
  constexpr int kLoadsInFlight = 4;
  __shared__ Place queues[kListWarps][2 * kWarp];
  __shared__ int32_t set_queues[kListWarps][(kLoadsInFlight + 1) * kWarp];
  const int warp = threadIdx.x / kWarp;
  const int lane = lane_id();
  for (int64_t query = thread_in_grid() / kWarp; query < search.query.rows;
       query += threads_in_grid() / kWarp) {
    Shortlist<AnySelector> shortlist = {search, space, query, queues[warp],
                                        AnySelector::create(space, warp, kListWarps)};
    const int count = search.probes_of(query) * scan.sets();
    if (search.continues && count == 0) continue;
    offer_earlier_matches(shortlist.selector, space, search, query);
    const float* best = scan.best + query * search.n_probe * scan.sets();
    const RunnersUp* runners_up = scan.runners_up + query * search.n_probe * scan.sets();
    // Any cut is correct, and the nearest lists give a good one. A counted probe may be anywhere.
    const int sample =
        search.probe_counts ? count : min(int64_t{count}, max(int64_t{1024}, 8 * int64_t{space.k}));
    const float cut =
        fmaxf(kth_highest(best, sample, space.k + (search.first_own_id >= 0)), kLeastScore);

    bool has_crowded_sets = false;
#pragma unroll 1
    for (int round = kBest; round < kWholeSets + has_crowded_sets; ++round) {
      // Sets that reach the threshold queue up too, so that a warpful is looked into at once.
      int32_t* sets = set_queues[warp];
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
            const unsigned votes = __ballot_sync(kAllLanes, scores[j] >= threshold);
            if (scores[j] >= threshold)
              sets[waiting + votes_before(votes)] = next + j * kWarp + lane;
            waiting += __popc(votes);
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
        const bool wanted[2] = {round == kBest || best[set] < cut, round == kRunnersUp &&
                                                                       others.second >= threshold &&
                                                                       marks[1] != marks[0]};
#pragma unroll 1
        for (int i = 0; i <= round; ++i) {
          shortlist.push_rows(lane < taken && (i ? wanted[1] : wanted[0]), set, scan.parts,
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

// A query's warpfuls of rows are dealt out to its splits in turn, through all its lists.
template <class AnySelector>
__global__ void __launch_bounds__(kThreads, 4)
    search_lists(const __grid_constant__ ListSearch search, const SelectorSpace<ivf::ById> space,
                 int splits, Match* partials) {
  const int lane = lane_id();
  for (int64_t task = thread_in_grid() / kWarp; task < search.query.rows * splits;
       task += threads_in_grid() / kWarp) {
    const int64_t query = task / splits;
    const int split = task % splits;
    auto selector = AnySelector::create(space, threadIdx.x / kWarp, kListWarps);
    const int64_t probes = search.probe_counts ? search.probe_counts[query] : search.n_probe;
    if (search.continues && probes == 0) continue;
    if (split == 0) offer_earlier_matches(selector, space, search, query);
    int dealt = 0;
    for (int64_t first = 0; first < probes; first += kWarp) {
      const int list =
          first + lane < probes ? search.probes[query * search.n_probe + first + lane] : -1;
      const Span rows = search.store.span(list);
      const int own = ceil_div(rows.size, kWarp) % splits;
      const int through = count_through_lane(own);
      const int start = (split + splits - (dealt + through - own) % splits) % splits * kWarp;
      dealt = (dealt + __shfl_sync(kAllLanes, through, kWarp - 1)) % splits;
      for (unsigned votes = __ballot_sync(kAllLanes, start < rows.size); votes != 0;
           votes &= votes - 1) {
        const auto its = [&](auto value) {
          return __shfl_sync(kAllLanes, value, __ffs(votes) - 1);
        };
        const int64_t end = its(rows.begin + rows.size);
        const int its_list = its(list);
        for (int64_t slot = its(rows.begin + start); slot < end; slot += splits * kWarp) {
          const Place place = {slot + lane < end ? static_cast<int32_t>(slot + lane) : -1,
                               its_list};
          selector.offer(measure(search, query, place), space);
        }
      }
    }
    selector.settle(space);
    if (splits == 1) write_matches(selector, search, query);
    for (int64_t i = lane; splits > 1 && i < space.k; i += kWarp) {
      partials[(query * space.k + i) * splits + split] = selector[i];
    }
    __syncwarp();
  }
}

// Goes through the splits' best, then their second best, and so on, until none of those enters.
template <class AnySelector>
__global__ void __launch_bounds__(kThreads)
    merge_lists(const __grid_constant__ ListSearch search, const SelectorSpace<ivf::ById> space,
                int splits, const Match* partials) {
  constexpr int kLoadsInFlight = 8;
  for (int64_t query = thread_in_grid() / kWarp; query < search.query.rows;
       query += threads_in_grid() / kWarp) {
    if (search.continues && search.probes_of(query) == 0) continue;
    auto selector = AnySelector::create(space, threadIdx.x / kWarp, kListWarps);
    const int64_t count = int64_t{splits} * space.k;
    int64_t last_entry = 0;
    for (int64_t first = 0; first < count && first - last_entry <= splits;
         first += kLoadsInFlight * kWarp) {
      Match loaded[kLoadsInFlight];
#pragma unroll
      for (int j = 0; j < kLoadsInFlight; ++j) {
        const int64_t i = first + j * kWarp + lane_id();
        loaded[j] = i < count ? partials[query * count + i] : Match::padding();
      }
      // Each lane offers its best first, so that few enter only to be displaced.
      while (true) {
        Match least = loaded[0];
#pragma unroll
        for (const Match match : loaded) least = match < least ? match : least;
        if (!__any_sync(kAllLanes, least < selector.limit)) break;
        selector.offer(least, space);
#pragma unroll
        for (Match& match : loaded) match = match.slot == least.slot ? Match::padding() : match;
        last_entry = first + kLoadsInFlight * kWarp - 1;
      }
    }
    selector.settle(space);
    write_matches(selector, search, query);
  }
}

int64_t shared_bytes(const ListGrid& grid) {
  return grid.space.fits_lanes() ? 0 : grid.space.shared_bytes(kListWarps);
}

}  // namespace

void launch_list_rerank(const ListSearch& search, const ListScan& scan, const ListGrid& grid,
                        Device device) {
  visit_selector(grid.space, [&](auto selector) {
    SharedMemoryKernel<rerank_lists<decltype(selector)>, kSelectorSharedBytes>::launch(
        grid.blocks, kThreads, shared_bytes(grid), device, search, scan, grid.space);
  });
}

void launch_list_direct(const ListSearch& search, int splits, Match* partials, const ListGrid& grid,
                        Device device) {
  visit_selector(grid.space, [&](auto selector) {
    SharedMemoryKernel<search_lists<decltype(selector)>, kSelectorSharedBytes>::launch(
        grid.blocks, kThreads, shared_bytes(grid), device, search, grid.space, splits, partials);
  });
}

void launch_list_merge(const ListSearch& search, int splits, const Match* partials,
                       const ListGrid& grid, Device device) {
  visit_selector(grid.space, [&](auto selector) {
    SharedMemoryKernel<merge_lists<decltype(selector)>, kSelectorSharedBytes>::launch(
        grid.blocks, kThreads, shared_bytes(grid), device, search, grid.space, splits, partials);
  });
}

}  // namespace torch_knn::cuda
