// Farthest points of large clouds, in rounds. First the whole GPU lowers the gaps that the last
// round's samples can change. Then a thread block selects an item's farthest rows, and samples
// among those alone. Gaps only shrink, so that is right while a sample is ahead of all other rows.

#include "kernels/common/atomics.h"
#include "kernels/common/for_each_bit.h"
#include "kernels/cuda/core/crew.cuh"
#include "kernels/cuda/core/ptx.cuh"
#include "kernels/cuda/core/shared_memory.cuh"
#include "kernels/cuda/points/farthest.cuh"
#include "kernels/cuda/select/block_selector.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarp;
constexpr int kBlocksPerMultiprocessor = 2;
constexpr int kRowsPerThread = 4;

template <class T>
using Bounds = Box<T, kNarrowSpace>;

template <class T>
struct alignas(16) Pick {
  T values[kNarrowSpace];
  uint32_t place;

  // Whether it may come nearer to a row in a box.
  __device__ bool reaches(const Bounds<T>& box, Candidate<T> farthest) const {
    T nearest[kNarrowSpace];
    clamp_into(box, values, nearest);
    return square_between(nearest, values) < -farthest.rank;
  }
};

// An item's part of a branch. A whole warp makes each call, with a lane for each leaf.
template <class T>
class Branch {
 public:
  // `slot` is the sum of the branch's number and the item's.
  __device__ Branch(const FarthestBuckets<T>& buckets, int64_t slot)
      : buckets_(buckets),
        item_(first_where(buckets.work.items.count - 1,
                          [&](int64_t item) {
                            return buckets.work.items.span(item + 1).begin / kBranchPlaces + item >=
                                   slot;
                          })),
        places_(buckets.work.items.span(item_)),
        number_(slot - item_),
        leaf_(number_ * kWarp + lane_id()) {}

  __device__ bool exists() const {
    return places_.size > 0 && buckets_.tree.overlaps(1, number_, places_);
  }

  // Before any sample.
  __device__ void start() const {
    const auto first_gap = [&](const auto& row, int64_t place, uint32_t /*mark*/) {
      buckets_.places[places_.begin + row.index()] = place;
      return row.takes_part() ? kInfinity<T> : T(-1);
    };
    change_leaves(has_leaf(), Candidate<T>::padding(), first_gap);
  }

  // By the last round's samples. Those that touch the branch gather in `near`.
  __device__ void lower(Pick<T> (&near)[kWarp]) const {
    const Farthest<T>& work = buckets_.work;
    const Span steps = buckets_.rounds[item_];
    if (steps.size == 0) return;
    const SampleList samples(work, item_);
    const Bounds<T> box = box_of_branch();
    const Candidate<T> farthest = buckets_.branches[number_ + item_];
    int count = 0;
    for (int step = lane_id(); step - lane_id() < steps.size; step += kWarp) {
      Pick<T> pick = {};
      bool is_near = false;
      if (step < steps.size) {
        const int64_t row = places_.begin + samples.read(steps.begin + step);
        load_point(work.rows, row, pick.values);
        pick.place = buckets_.places[row];
        is_near = pick.place / kBranchPlaces == number_ || pick.reaches(box, farthest);
      }
      if (count + __popc(__ballot_sync(kAllLanes, is_near)) > kWarp) {
        lower_leaves(near, count);
        count = 0;
      }
      push_lanes(near, count, is_near, pick);
    }
    if (count > 0) lower_leaves(near, count);
  }

 private:
  __device__ bool has_leaf() const { return buckets_.tree.overlaps(0, leaf_, places_); }

  // A tree of one branch has no level of them.
  __device__ Bounds<T> box_of_branch() const {
    const Tree<T, kNarrowSpace>& tree = buckets_.tree;
    if (tree.level_starts[1] > kWarp) return tree.boxes[tree.level_starts[1] + number_];
    constexpr T kFar = kInfinity<T>;
    return {{-kFar, -kFar, -kFar}, {kFar, kFar, kFar}, 0};
  }

  __device__ void lower_leaves(const Pick<T>* picks, int count) const {
    __syncwarp();
    Candidate<T> farthest = Candidate<T>::padding();
    uint32_t touched_by = 0;
    if (has_leaf()) {
      farthest = buckets_.leaves[leaf_ + item_];
      const Bounds<T> box = buckets_.tree.boxes[leaf_];
      for (int i = 0; i < count; ++i) {
        const Pick<T> pick = picks[i];
        if (pick.place / kWarp == leaf_ || pick.reaches(box, farthest)) touched_by |= 1U << i;
      }
    }
    change_leaves(touched_by, farthest, [&](const auto& row, int64_t place, uint32_t near) {
      T gap = buckets_.gaps[place];
      for_each_bit(near, [&](int number) {
        const Pick<T> pick = picks[number];
        gap = pick.place == place ? -1 : fmin(gap, square_between(row.values, pick.values));
      });
      return gap;
    });
    __syncwarp();
  }

  // In each leaf whose mark is not 0, the gaps become new_gap(row, place, mark).
  template <class NewGap>
  __device__ void change_leaves(uint32_t mark, Candidate<T> farthest, const NewGap& new_gap) const {
    if (mark != 0) prefetch_leaf();
    for_each_bit(__ballot_sync(kAllLanes, mark != 0), [&](int lane) {
      const uint32_t mark_of_leaf = __shfl_sync(kAllLanes, mark, lane);
      const int64_t place = number_ * kBranchPlaces + lane * kWarp + lane_id();
      Candidate<T> own = Candidate<T>::padding();
      if (place >= places_.begin && place < places_.begin + places_.size) {
        const Point<T, kNarrowSpace> row = buckets_.tree.points[place];
        const T gap = buckets_.gaps[place] = new_gap(row, place, mark_of_leaf);
        own = Farthest<T>::candidate(gap, row.index());
      }
      own = best_of_warp(own);
      if (lane == lane_id()) buckets_.leaves[leaf_ + item_] = farthest = own;
    });
    farthest = best_of_warp(farthest);
    if (lane_id() == 0) buckets_.branches[number_ + item_] = farthest;
  }

  // The warp goes through its leaves one after another, and would wait for each.
  __device__ void prefetch_leaf() const {
    constexpr int kPointsPerLine = 128 / sizeof(Point<T, kNarrowSpace>);
    const int64_t last = places_.begin + places_.size - 1;
#pragma unroll
    for (int i = 0; i < kWarp; i += kPointsPerLine) {
      ptx::prefetch_l1(buckets_.tree.points + min(leaf_ * kWarp + i, last));
    }
    ptx::prefetch_l1(buckets_.gaps + leaf_ * kWarp);
  }

  const FarthestBuckets<T>& buckets_;
  int64_t item_;
  Span places_;
  int64_t number_;
  int64_t leaf_;
};

// Selects an item's farthest branches, the farthest leaves of those, and the farthest rows of
// those. They stay in the selector's buffer, and precede the result. No other row does.
template <class T>
__device__ Candidate<T> select_farthest(const FarthestBuckets<T>& buckets, int64_t item) {
  __shared__ uint32_t parents[kThreads];
  const Span places = buckets.work.items.span(item);
  Candidate<T> limit = Candidate<T>::padding();
  // A selector may keep a 64th more than it is asked for.
  const auto select = [&](int most, int64_t count, const auto& candidate_at) {
    BlockSelector<T> selector(most - most / 32);
    selector.limit = limit;
    selector.offer_each(count, candidate_at);
    limit = selector.limit;
    selector.tighten();
    if (selector.limit < limit) limit = selector.limit;
  };
  const auto select_children = [&](int most, int level, const auto& candidate_of) {
    const int count = block_selection::size();
    if (threadIdx.x < count) {
      const uint32_t index = block_selection::buffer<T>()[threadIdx.x].index;
      parents[threadIdx.x] = buckets.tree.box_of(buckets.places[places.begin + index], level);
    }
    select(most, count * kWarp, [&](int64_t i) {
      const int64_t child = int64_t{parents[i / kWarp]} * kWarp + i % kWarp;
      return buckets.tree.overlaps(level - 1, child, places) ? candidate_of(child)
                                                             : Candidate<T>::padding();
    });
  };
  const int64_t first = places.begin / kBranchPlaces;
  const int64_t end = places.size > 0 ? ceil_div(places.begin + places.size, kBranchPlaces) : first;
  select(kThreads, end - first, [&](int64_t i) { return buckets.branches[first + i + item]; });
  select_children(kThreads, 1, [&](int64_t leaf) { return buckets.leaves[leaf + item]; });
  select_children(kThreads * kRowsPerThread, 0, [&](int64_t place) {
    return Farthest<T>::candidate(buckets.gaps[place], buckets.tree.points[place].index());
  });
  return limit;
}

// Takes samples from `step` on, and returns the step that it has come to.
template <class T>
__device__ int64_t sample_selected(const Farthest<T>& work, int64_t item, int64_t step,
                                   Candidate<T> limit, int& turn) {
  const Span places = work.items.span(item);
  const int count = block_selection::size();
  Point<T, kNarrowSpace> rows[kRowsPerThread] = {};
  T gaps[kRowsPerThread];
#pragma unroll
  for (int slot = 0; slot < kRowsPerThread; ++slot) {
    gaps[slot] = -1;
    if (slot * kThreads + threadIdx.x >= count) continue;
    const Candidate<T> own = block_selection::buffer<T>()[slot * kThreads + threadIdx.x];
    load_point(work.rows, places.begin + own.index, rows[slot].values);
    rows[slot].code = own.index;
    gaps[slot] = -own.rank;
  }
  const SampleList samples(work, item);
  for (; step < samples.size(); ++step) {
    Candidate<T> best = limit;
#pragma unroll
    for (int slot = 0; slot < kRowsPerThread; ++slot) {
      const Candidate<T> own = {-gaps[slot], rows[slot].code};
      if (own < best) best = own;
    }
    best = best_of_block(best, turn);
    if (!(best < limit) || best.rank > 0) break;
    T taken[kNarrowSpace];
    load_point(work.rows, places.begin + best.index, taken);
    samples.write(step, best.index);
#pragma unroll
    for (int slot = 0; slot < kRowsPerThread; ++slot) {
      const T gap = rows[slot].code == best.index ? -1 : gaps[slot];
      gaps[slot] = fmin(gap, square_between(rows[slot].values, taken));
    }
  }
  return step;
}

template <class T>
__device__ void sample_round(const FarthestBuckets<T>& buckets, int64_t item, int& turn) {
  const Farthest<T>& work = buckets.work;
  const Span last = buckets.rounds[item];
  if (last.begin < 0) return;
  const int64_t begin = last.begin + last.size;
  const int64_t end = sample_selected(work, item, begin, select_farthest(buckets, item), turn);
  const SampleList samples(work, item);
  if (end == begin) samples.pad_from(end);
  if (threadIdx.x != 0) return;
  const bool is_finished = end == begin || end == samples.size();
  buckets.rounds[item] = is_finished ? Span{-1, 0} : Span{begin, end - begin};
  if (is_finished) atomicAdd(&buckets.counts->finished_items, 1);
}

template <class T>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    sample_buckets(const __grid_constant__ FarthestBuckets<T> buckets) {
  __shared__ Pick<T> near[kWarps][kWarp];
  const Farthest<T>& work = buckets.work;
  ResidentCrew crew(&buckets.counts->crew);
  if (!crew.has_this_block()) return;
  const auto for_each_branch = [&](const auto& body) {
    // Branches that lie together change together, so they go to different blocks.
    const int64_t first = int64_t{threadIdx.x / kWarp} * crew.blocks + crew.block;
    for (int64_t slot = first; slot < box_slots(work.items, kBranchPlaces); slot += crew.warps()) {
      const Branch<T> branch(buckets, slot);
      if (branch.exists()) body(branch);
    }
    crew.sync();
  };
  for (int64_t item = crew.thread(); item < work.items.count; item += crew.threads()) {
    buckets.rounds[item] = {0, SampleList(work, item).has_first() ? 1 : 0};
  }
  for_each_branch([](const Branch<T>& branch) { branch.start(); });
  for (int turn = 0; load_atomically(&buckets.counts->finished_items) < work.items.count;) {
    for_each_branch([&](const Branch<T>& branch) { branch.lower(near[threadIdx.x / kWarp]); });
    for (int64_t item = crew.block; item < work.items.count; item += crew.blocks) {
      sample_round(buckets, item, turn);
    }
    crew.sync();
  }
}

}  // namespace

template <class T>
void launch_farthest_by_buckets(const FarthestBuckets<T>& buckets, Device device) {
  const Partition& items = buckets.work.items;
  const int64_t wanted = std::max(items.count, box_slots(items, kBranchPlaces) / 2);
  constexpr int kBytes = kSelectorBytesPerThread<T> * kThreads;
  check_cuda(cudaMemsetAsync(buckets.counts, 0, sizeof(*buckets.counts), device.stream));
  SharedMemoryKernel<sample_buckets<T>, kBytes>::launch(
      std::min<int64_t>(wanted, kBlocksPerMultiprocessor * device.multiprocessors), kThreads,
      kBytes, device, buckets);
}

TORCH_KNN_INSTANTIATE(launch_farthest_by_buckets);

}  // namespace torch_knn::cuda
