// A block takes one group. A warp measures eight fresh rows against all, a row or two to each lane.
// Pairs that could enter a list are queued, so that all threads share the slow offers.

#include "kernels/cuda/core/vec4.cuh"
#include "kernels/cuda/core/warp.cuh"
#include "kernels/cuda/graph/graph.h"

namespace torch_knn::cuda {
namespace {

using graph::kGroupRows;

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kOwnRows = 8;
constexpr int kSliceVecs = 16;

struct alignas(8) Proposal {
  float square;
  uint8_t members[2];
  bool enters[2];
};

union Workspace {
  Vec4<float> slice[kGroupRows][kSliceVecs + 1];  // The spare Vec4 staggers the banks.
  Proposal queue[kGroupRows * (kGroupRows - 1) / 2];
};

// Sums run through the columns in order, so a pair has the same bits wherever it meets.
template <int kHalves>
__device__ __forceinline__ void add_squares(const Workspace& space, int first_own, int first_other,
                                            int vecs, float (*sums)[kOwnRows]) {
#pragma unroll 2
  for (int vec = 0; vec < vecs; ++vec) {
    Vec4<float> others[kHalves];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      others[half] = space.slice[first_other + half * kWarp + lane_id()][vec];
    }
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      const Vec4<float> own = space.slice[first_own + r][vec];
#pragma unroll
      for (int i = 0; i < kHalves * kVecSize; ++i) {
        const float step = own.values[i / kHalves] - others[i % kHalves].values[i / kHalves];
        sums[i % kHalves][r] = fmaf(step, step, sums[i % kHalves][r]);
      }
    }
  }
}

// Stale reads are safe: cells only fall, and stay in order.
__device__ void offer(uint64_t* cells, int length, uint64_t key) {
  int low = 0;
  for (int high = length; low < high;) {
    const int middle = (low + high) / 2;
    const uint64_t held = cells[middle];
    if (held == key) return;
    if (held < key) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  graph::keep_least(cells + low, length - low, key);
}

template <bool kAligned>
__global__ void __launch_bounds__(kThreads, 8) join_groups(const graph::Join join) {
  __shared__ Workspace space;
  __shared__ int32_t members[kGroupRows];
  __shared__ uint64_t worst[kGroupRows];
  __shared__ bool is_zero[kGroupRows];
  __shared__ int queued;
  const graph::Group& group = join.groups[blockIdx.x];
  const int size = group.size;
  const int fresh = group.fresh;
  if (fresh == 0 || size < 2) return;
  if (threadIdx.x < size) members[threadIdx.x] = group.rows[threadIdx.x];
  if (threadIdx.x == 0) queued = 0;
  __syncthreads();
  if (threadIdx.x < size) {
    worst[threadIdx.x] = join.lists[members[threadIdx.x]][join.lists.length - 1];
    is_zero[threadIdx.x] = join.is_zero && join.is_zero[members[threadIdx.x]];
  }

  // Where few rows are fresh only the first warp measures, so blocks differ in which that is.
  const int first = (threadIdx.x / kWarp + blockIdx.x) % kWarps * kOwnRows;
  // Against the two halves of the group, and of rows in the second half against that.
  float sums[3][kOwnRows] = {};
  for (int64_t begin = 0; begin < join.width; begin += kSliceVecs * kVecSize) {
    const int vecs = min(int64_t{kSliceVecs}, ceil_div(join.width - begin, kVecSize));
    const int vec = threadIdx.x % kSliceVecs;
    constexpr int kRowsAtOnce = kThreads / kSliceVecs;
    for (int row = threadIdx.x / kSliceVecs; row < size && vec < vecs; row += 4 * kRowsAtOnce) {
      Vec4<float> loaded[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* values =
            join.values + members[min(row + i * kRowsAtOnce, size - 1)] * join.width;
        loaded[i] = load_vec4(values, begin + vec * kVecSize, join.width, kAligned);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) space.slice[row + i * kRowsAtOnce][vec] = loaded[i];
    }
    __syncthreads();
    if (first < fresh && size <= kWarp) add_squares<1>(space, first, 0, vecs, sums);
    if (first < fresh && size > kWarp) add_squares<2>(space, first, 0, vecs, sums);
    if (first + kWarp < fresh) add_squares<1>(space, first + kWarp, kWarp, vecs, sums + 2);
    __syncthreads();
  }

#pragma unroll
  for (int part = 0; part < 3; ++part) {
    const int other = (part > 0 ? kWarp : 0) + lane_id();
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      const int own = first + (part == 2 ? kWarp : 0) + r;
      if (own >= fresh || other <= own || other >= size) continue;
      const float square = is_zero[own] || is_zero[other] ? join.kZeroRowSquare : sums[part][r];
      const bool enters_own = graph::key_of(square, members[other]) < worst[own];
      const bool enters_other = graph::key_of(square, members[own]) < worst[other];
      if (enters_own || enters_other) {
        space.queue[atomicAdd(&queued, 1)] = {
            square, {uint8_t(own), uint8_t(other)}, {enters_own, enters_other}};
      }
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < 2 * queued; i += kThreads) {
    const Proposal& proposal = space.queue[i / 2];
    if (!proposal.enters[i % 2]) continue;
    offer(join.lists[members[proposal.members[i % 2]]], join.lists.length,
          graph::key_of(proposal.square, members[proposal.members[1 - i % 2]]));
  }
}

}  // namespace

void launch_join(const graph::Join& join, Device device) {
  const auto kernel = is_aligned(RowsView<float>{join.values, 0, join.width}) ? join_groups<true>
                                                                              : join_groups<false>;
  kernel<<<join.count, kThreads, 0, device.stream>>>(join);
}

}  // namespace torch_knn::cuda
