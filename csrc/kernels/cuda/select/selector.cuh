#pragma once

// Keeps the first k of a stream of candidates, for any k. One warp works on a selector, and every
// lane holds the same copy of it.

#include "kernels/common/problem.h"
#include "kernels/cuda/core/warp.cuh"
#include "kernels/cuda/select/selector_space.h"

namespace torch_knn::cuda {

// For a warpful or less. Candidates are distinct, so each counts its way to a place of its own.
template <class T>
__device__ void sort_by_counting(Candidate<T>* values, uint32_t count) {
  const Candidate<T> own = lane_id() < count ? values[lane_id()] : Candidate<T>::padding();
  int place = 0;
#pragma unroll 4
  for (uint32_t i = 0; i < count; ++i) place += values[i] < own;
  __syncwarp();
  if (lane_id() < count) values[place] = own;
  __syncwarp();
}

// A bitonic network whose comparisons all ascend, so missing partners act as padding.
template <class T>
__device__ __noinline__ void sort_candidates(Candidate<T>* values, uint32_t count) {
  __syncwarp();
  if (count <= kWarp) return sort_by_counting(values, count);
  for (uint32_t half = 1; half < count; half *= 2) {
    for (uint32_t gap = half; gap > 0; gap /= 2) {
      const uint32_t flip = gap == half ? 2 * half - 1 : gap;
      for (uint32_t i = lane_id();; i += kWarp) {
        const uint32_t low = 2 * i - (i & (gap - 1));
        if (low >= count) break;
        const uint32_t high = low ^ flip;
        if (high >= count) continue;
        const Candidate<T> first = values[low];
        const Candidate<T> second = values[high];
        if (second < first) {
          values[low] = second;
          values[high] = first;
        }
      }
      __syncwarp();
    }
  }
}

template <class T>
struct Selector {
  Candidate<T> limit;  // The k-th best as of the last sort; padding while fewer are known.
  Candidate<T>* buffer;
  uint32_t count;
  uint32_t sorted;

  // Selector `index` of the `per_block` in this block.
  __device__ static Selector create(const SelectorSpace<T>& space, int index, int per_block) {
    extern __shared__ __align__(16) char selector_memory[];
    Candidate<T>* block_buffers =
        space.scratch ? space.scratch + int64_t{blockIdx.x} * per_block * space.capacity
                      : reinterpret_cast<Candidate<T>*>(selector_memory);
    return {Candidate<T>::padding(), block_buffers + int64_t{index} * space.capacity, 0, 0};
  }

  // One candidate a lane; lanes without one offer padding.
  __device__ void offer(Candidate<T> candidate, const SelectorSpace<T>& space) {
    const bool enters = candidate < limit;
    const unsigned votes = __ballot_sync(kAllLanes, enters);
    if (enters) buffer[count + votes_before(votes)] = candidate;
    count += __popc(votes);
    if (count + kWarp > space.capacity) settle(space);
  }

  __device__ void settle(const SelectorSpace<T>& space) {
    if (sorted == count) return;
    sort_candidates(buffer, count);
    if (count >= space.k) {
      count = space.k;
      limit = buffer[count - 1];
    }
    sorted = count;
    __syncwarp();
  }

  // Valid once settled.
  __device__ Candidate<T> operator[](int64_t place) const {
    return place < count ? buffer[place] : Candidate<T>::padding();
  }

  // For a scan that steers by the limit: settles if that would lower it much.
  __device__ void tighten(const SelectorSpace<T>& space) {
    if (count >= space.k && (sorted < space.k || count - sorted > space.k / 4)) settle(space);
  }
};

// A Selector for k up to kSlots warpfuls, always settled, in registers: the i-th best is in slot
// i / 32 of lane i % 32.
template <class T, int kSlots>
struct LaneSelector {
  Candidate<T> limit;
  Candidate<T> own[kSlots];

  __device__ static LaneSelector create(const SelectorSpace<T>&, int, int) {
    LaneSelector selector;
    selector.limit = Candidate<T>::padding();
#pragma unroll
    for (Candidate<T>& slot : selector.own) slot = Candidate<T>::padding();
    return selector;
  }

  __device__ void offer(Candidate<T> candidate, const SelectorSpace<T>& space) {
    const int lane = lane_id();
    unsigned votes = __ballot_sync(kAllLanes, candidate < limit);
    if (kSlots == 1 && __popc(votes) > kMostInsertions) {
      merge(candidate < limit ? candidate : Candidate<T>::padding());
      lower_limit(own[0], space);
      return;
    }
    while (votes != 0) {
      const Candidate<T> newcomer = of_lane(candidate, __ffs(votes) - 1);
      Candidate<T> carried = newcomer;
      Candidate<T> top = newcomer;
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        if (slot > 0 && slot * kWarp >= space.k) break;
        const Candidate<T> turned = of_lane(own[slot], lane - 1);
        const Candidate<T> before = lane > 0 ? turned : carried;
        if (newcomer < own[slot]) own[slot] = newcomer < before ? before : newcomer;
        carried = turned;
        top = own[slot];
      }
      lower_limit(top, space);
      votes &= (votes - 1) & __ballot_sync(kAllLanes, candidate < limit);
    }
  }

  __device__ void settle(const SelectorSpace<T>&) {}
  __device__ void tighten(const SelectorSpace<T>&) {}

  // `place` must be one of the calling lane's.
  __device__ Candidate<T> operator[](int64_t place) const {
    Candidate<T> result = Candidate<T>::padding();
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      if (place / kWarp == slot) result = own[slot];
    }
    return result;
  }

 private:
  // More newcomers than this are cheaper to sort together.
  static constexpr int kMostInsertions = 6;

  __device__ void lower_limit(Candidate<T> top_slot, const SelectorSpace<T>& space) {
    const Candidate<T> last = of_lane(top_slot, space.k - 1);
    if (!last.is_padding()) limit = last;
  }

  __device__ static void exchange(Candidate<T>& value, int gap, bool keeps_less) {
    const Candidate<T> other = of_lane(value, lane_id() ^ gap);
    if ((other < value) == keeps_less) value = other;
  }

  // Bitonic: newcomers are sorted downwards, so the lesser of each lane's two are the best 32.
  __device__ void merge(Candidate<T> newcomer) {
    const int lane = lane_id();
#pragma unroll
    for (int size = 2; size <= kWarp; size *= 2) {
#pragma unroll
      for (int gap = size / 2; gap > 0; gap /= 2) {
        exchange(newcomer, gap, ((lane & gap) == 0) != ((lane & size) == 0));
      }
    }
    if (newcomer < own[0]) own[0] = newcomer;
#pragma unroll
    for (int gap = kWarp / 2; gap > 0; gap /= 2) exchange(own[0], gap, (lane & gap) == 0);
  }

  // Lanes count modulo the warp.
  __device__ static Candidate<T> of_lane(Candidate<T> value, int lane) {
    const auto take = [&](auto field) { return __shfl_sync(kAllLanes, field, lane); };
    if constexpr (requires { value.id; }) {
      return {take(value.rank), take(value.slot), take(value.id)};
    } else {
      return {take(value.rank), take(value.index)};
    }
  }
};

// Calls visitor(selector) with a value of the type that suits the space.
template <class T, class Visitor>
void visit_selector(const SelectorSpace<T>& space, Visitor&& visitor) {
  if (space.k <= kWarp) {
    visitor(LaneSelector<T, 1>{});
  } else if (space.fits_lanes()) {
    visitor(LaneSelector<T, kMaxLaneK / kWarp>{});
  } else {
    visitor(Selector<T>{});
  }
}

// Offers the sorted results of several splits, which lie as [k][split]: their best, then their
// second best, and so on, until none of those enters.
template <class AnySelector, class T>
__device__ void merge_splits(AnySelector& selector, const SelectorSpace<T>& space,
                             const Candidate<T>* partials, int64_t splits) {
  constexpr int kLoadsInFlight = 8;
  const int64_t count = splits * space.k;
  int64_t last_entry = 0;
  for (int64_t first = 0; first < count && first - last_entry <= splits;
       first += kLoadsInFlight * kWarp) {
    Candidate<T> loaded[kLoadsInFlight];
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j) {
      const int64_t i = first + j * kWarp + lane_id();
      loaded[j] = i < count ? partials[i] : Candidate<T>::padding();
    }
    // Each lane offers its best first, so that few enter only to be displaced.
    while (true) {
      Candidate<T> least = loaded[0];
#pragma unroll
      for (const Candidate<T> own : loaded) least = own < least ? own : least;
      if (!__any_sync(kAllLanes, least < selector.limit)) break;
      selector.offer(least, space);
#pragma unroll
      for (Candidate<T>& own : loaded) own = least < own ? own : Candidate<T>::padding();
      last_entry = first + kLoadsInFlight * kWarp - 1;
    }
  }
  selector.settle(space);
}

// The selector must be settled.
template <class AnySelector, class T>
__device__ void write_selection(const AnySelector& selector, const Output<T>& output, int64_t row,
                                int64_t index_base) {
  for (int64_t column = lane_id(); column < output.k; column += kWarp) {
    output.write(row, column, selector[column], index_base);
  }
}

}  // namespace torch_knn::cuda
