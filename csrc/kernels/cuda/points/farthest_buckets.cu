// Farthest points of large clouds. A thread block takes an item, and each of its threads a region
// of consecutive leaves of the tree. A round picks several samples among the regions' farthest
// rows, and then updates the leaves that those can change.

#include "kernels/cuda/core/ptx.cuh"
#include "kernels/cuda/points/farthest.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kLeafThreads = 256;
constexpr int kMaxPicks = 32;  // In a round; a mask has a bit for each.

template <class T>
using Bounds = Box<T, kNarrowSpace>;

template <class T>
struct Pick {
  T values[kNarrowSpace];
  uint32_t index;

  // Whether it takes, or may come nearer to, one of the rows in a box.
  __device__ bool touches(const Bounds<T>& box, Candidate<T> farthest) const {
    T nearest[kNarrowSpace];
    clamp_into(box, values, nearest);
    return farthest.index == index || square_between(nearest, values) < -farthest.rank;
  }

  __device__ T lower(T gap, const Point<T, kNarrowSpace>& point) const {
    return point.index() == index ? -1 : fmin(gap, square_between(point.values, values));
  }
};

template <class T>
__device__ FarthestTwo<T> no_rows() {
  return {Candidate<T>::padding(), Candidate<T>::padding()};
}

template <class T>
__device__ FarthestTwo<T> joined(FarthestTwo<T> one, FarthestTwo<T> other) {
  if (other.first < one.first) {
    return {other.first, one.first < other.second ? one.first : other.second};
  }
  return {one.first, other.first < one.second ? other.first : one.second};
}

template <class T>
__device__ FarthestTwo<T> joined_over_warp(FarthestTwo<T> own) {
  const Candidate<T> first = best_of_warp(own.first);
  return {first, best_of_warp(own.first.index == first.index ? own.second : own.first)};
}

// A warp replaces each gap of an item's part of a leaf by new_gap(point, place).
template <class T, class NewGap>
__device__ FarthestTwo<T> update_leaf(const FarthestBuckets<T>& buckets, Span places, int64_t leaf,
                                      const NewGap& new_gap) {
  const int64_t place = leaf * kWarp + lane_id();
  FarthestTwo<T> own = no_rows<T>();
  if (place >= places.begin && place < places.begin + places.size) {
    const Point<T, kNarrowSpace> point = buckets.tree.points[place];
    const T gap = new_gap(point, place);
    buckets.gaps[place] = gap;
    own.first = Farthest<T>::candidate(gap, point.index());
  }
  return joined_over_warp(own);
}

// A warp takes a leaf, which may hold rows of several items.
template <class T>
__global__ void __launch_bounds__(kLeafThreads)
    start_leaves(const __grid_constant__ FarthestBuckets<T> buckets) {
  const Farthest<T>& work = buckets.work;
  const int64_t leaf = warp_in_grid();
  if (leaf * kWarp >= work.items.total_size()) return;
  for (int64_t item = max(work.items.part_of(leaf * kWarp), int64_t{0}); item < work.items.count;
       ++item) {
    const Span places = work.items.span(item);
    if (places.begin >= (leaf + 1) * kWarp) return;
    const int64_t last = work.indices[item * work.samples + buckets.taken - 1];
    Pick<T> pick = {{}, static_cast<uint32_t>(last - (work.items.ptr ? places.begin : 0))};
    if (last >= 0) load_point(work.rows, places.begin + pick.index, pick.values);
    const FarthestTwo<T> farthest =
        update_leaf(buckets, places, leaf, [&](const auto& point, int64_t) {
          return last < 0 ? T(-1) : pick.lower(work.gaps[places.begin + point.index()], point);
        });
    if (lane_id() == 0) buckets.leaves[leaf + item] = farthest;
  }
}

template <class T>
class BucketSampler {
 public:
  struct Shared {
    FarthestTwo<T> regions[kMaxSamplingThreads];
    Pick<T> picks[kMaxPicks];
    // The regions that a round's picks touch, and which picks do.
    uint32_t touched_by[kMaxSamplingThreads];
    uint16_t touched[kMaxSamplingThreads];
    int touched_count;
  };

  __device__ BucketSampler(const FarthestBuckets<T>& buckets, int64_t item, Shared& shared,
                           int& turn)
      : buckets_(buckets),
        item_(item),
        places_(buckets.work.items.span(item)),
        shared_(shared),
        turn_(turn),
        first_leaf_(places_.begin / kWarp),
        end_leaf_(places_.size > 0 ? ceil_div(places_.begin + places_.size, kWarp) : first_leaf_) {
    // Aligned regions follow the cuts of the tree.
    while (((end_leaf_ - 1) >> region_bits_) - (first_leaf_ >> region_bits_) >= int(blockDim.x)) {
      ++region_bits_;
    }
    FarthestTwo<T> farthest = no_rows<T>();
#pragma unroll
    for (int axis = 0; axis < kNarrowSpace; ++axis) {
      box_.low[axis] = kInfinity<T>;
      box_.high[axis] = -kInfinity<T>;
    }
    for (int leaf = region_start(threadIdx.x); leaf < region_start(threadIdx.x + 1); ++leaf) {
      farthest = joined(farthest, buckets.leaves[leaf + item]);
      const Bounds<T>& box = buckets.tree.boxes[leaf];
#pragma unroll
      for (int axis = 0; axis < kNarrowSpace; ++axis) {
        box_.low[axis] = fmin(box_.low[axis], box.low[axis]);
        box_.high[axis] = fmax(box_.high[axis], box.high[axis]);
      }
    }
    shared.regions[threadIdx.x] = farthest;
  }

  __device__ void run() {
    for (int64_t step = buckets_.taken; step < buckets_.work.samples;) {
      const int picks = pick(step);
      __syncthreads();
      if (picks == 0) return pad_samples(buckets_.work, item_, step);
      step += picks;
      for (int i = threadIdx.x / kWarp; i < shared_.touched_count; i += blockDim.x / kWarp) {
        update_region(shared_.touched[i], shared_.touched_by[i]);
      }
      __syncthreads();
    }
  }

 private:
  __device__ int region_start(int region) const {
    const int leaf = ((first_leaf_ >> region_bits_) + region) << region_bits_;
    return min(max(leaf, first_leaf_), end_leaf_);
  }

  // Gaps only shrink, so a region's farthest row is the next sample as long as it stays ahead of
  // every region's second. Returns how many it took.
  __device__ int pick(int64_t step) {
    const Farthest<T>& work = buckets_.work;
    if (threadIdx.x == 0) shared_.touched_count = 0;
    const FarthestTwo<T> region = shared_.regions[threadIdx.x];
    const Candidate<T> limit = best_of_block(region.second, turn_);
    Candidate<T> own = region.first < limit ? region.first : Candidate<T>::padding();
    Point<T, kNarrowSpace> point = {{}, own.index};
    if (!own.is_padding()) load_point(work.rows, places_.begin + own.index, point.values);
    uint32_t touched_by = 0;
    int picks = 0;
    for (; picks < kMaxPicks && step + picks < work.samples; ++picks) {
      const Candidate<T> best = best_of_block(own, turn_);
      if (!(best < limit)) break;
      Pick<T> pick = {{}, best.index};
      load_point(work.rows, places_.begin + best.index, pick.values);
      if (threadIdx.x == 0) {
        shared_.picks[picks] = pick;
        work.write(item_, step + picks, best);
      }
      if (!own.is_padding()) own = Farthest<T>::candidate(pick.lower(-own.rank, point), own.index);
      if (pick.touches(box_, region.first)) touched_by |= 1U << picks;
    }
    if (touched_by != 0) {
      const int place = atomicAdd(&shared_.touched_count, 1);
      shared_.touched[place] = threadIdx.x;
      shared_.touched_by[place] = touched_by;
    }
    return picks;
  }

  // By a warp.
  __device__ void update_region(int region, uint32_t picks) const {
    FarthestTwo<T> all = no_rows<T>();
    const int end = region_start(region + 1);
    for (int first = region_start(region); first < end; first += kWarp) {
      const int leaf = first + lane_id();
      FarthestTwo<T> own = no_rows<T>();
      uint32_t touched_by = 0;
      if (leaf < end) {
        own = buckets_.leaves[leaf + item_];
        const Bounds<T> box = buckets_.tree.boxes[leaf];
        for (uint32_t rest = picks; rest != 0; rest &= rest - 1) {
          const int pick = __ffs(rest) - 1;
          if (shared_.picks[pick].touches(box, own.first)) touched_by |= 1U << pick;
        }
      }
      if (touched_by != 0) prefetch(leaf);
      for (uint32_t lanes = __ballot_sync(kAllLanes, touched_by != 0); lanes != 0;
           lanes &= lanes - 1) {
        const int lane = __ffs(lanes) - 1;
        const uint32_t near = __shfl_sync(kAllLanes, touched_by, lane);
        const FarthestTwo<T> updated =
            update_leaf(buckets_, places_, first + lane, [&](const auto& point, int64_t place) {
              T gap = buckets_.gaps[place];
              for (uint32_t rest = near; rest != 0; rest &= rest - 1) {
                gap = shared_.picks[__ffs(rest) - 1].lower(gap, point);
              }
              return gap;
            });
        if (lane == lane_id()) buckets_.leaves[leaf + item_] = own = updated;
      }
      all = joined(all, own);
    }
    all = joined_over_warp(all);
    if (lane_id() == 0) shared_.regions[region] = all;
  }

  // The warp goes through its leaves one after another, and would wait for each.
  __device__ void prefetch(int64_t leaf) const {
    constexpr int kPointsPerLine = 128 / sizeof(Point<T, kNarrowSpace>);
    const int64_t last = places_.begin + places_.size - 1;
#pragma unroll
    for (int i = 0; i < kWarp; i += kPointsPerLine) {
      ptx::prefetch_l1(buckets_.tree.points + min(leaf * kWarp + i, last));
    }
    ptx::prefetch_l1(buckets_.gaps + leaf * kWarp);
  }

  const FarthestBuckets<T>& buckets_;
  int64_t item_;
  Span places_;
  Shared& shared_;
  int& turn_;
  int first_leaf_;
  int end_leaf_;
  int region_bits_ = 0;
  Bounds<T> box_;  // Of this thread's region.
};

template <class T>
__global__ void __launch_bounds__(kMaxSamplingThreads)
    sample_buckets(const __grid_constant__ FarthestBuckets<T> buckets) {
  __shared__ typename BucketSampler<T>::Shared shared;
  int turn = 0;
  for (int64_t item = blockIdx.x; item < buckets.work.items.count; item += gridDim.x) {
    BucketSampler<T>(buckets, item, shared, turn).run();
  }
}

}  // namespace

template <class T>
void launch_farthest_by_buckets(const FarthestBuckets<T>& buckets, Device device) {
  const Partition& items = buckets.work.items;
  start_leaves<<<blocks_for(items.total_size(), kLeafThreads), kLeafThreads, 0, device.stream>>>(
      buckets);
  const int threads = std::clamp<int64_t>(round_up(ceil_div(items.max_size, kWarp), kWarp), 128,
                                          kMaxSamplingThreads);
  sample_buckets<<<blocks_for(items.count, 1), threads, 0, device.stream>>>(buckets);
}

TORCH_KNN_INSTANTIATE(launch_farthest_by_buckets);

}  // namespace torch_knn::cuda
