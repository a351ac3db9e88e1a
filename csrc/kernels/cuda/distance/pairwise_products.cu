// A block takes one tile, and each of its eight warps 64 queries by 32 corpus rows of that.

#include "kernels/cuda/core/features.cuh"
#include "kernels/cuda/core/ptx.cuh"
#include "kernels/cuda/distance/measure.cuh"
#include "kernels/cuda/distance/pairwise.h"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kStages = 3;
constexpr int kStageBytes = 2 * kSliceBytes;

struct Products {
  Pairs<float> pairs;
  SplitRows queries;
  SplitRows rows;
  bool* failed;
  float* distances;
};

#if __CUDA_ARCH__ >= 800

constexpr int kCellBytes = 16;
constexpr int kHalfBytes = kSliceBytes / 2;
// Redoing this many pairs takes about as long as doing the whole tile by differences.
constexpr int kMaxRedone = 768;

using Sums = float[4][4][4];  // [query block of 16][row block of 8][fragment]

// Tensor cores truncate as they add, so each slice starts from zero and is added here. The two
// mixed products are kept apart, so that swapping a pair's rows gives the same bits.
__device__ __forceinline__ void multiply_slice(Sums& sums, uint32_t queries, uint32_t rows) {
  const int lane = lane_id();
  uint32_t b[4][2][4];
#pragma unroll
  for (int j = 0; j < 4; ++j) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      ptx::load_matrices(
          b[j][half],
          rows + half * kHalfBytes + (lane / 8 * kPairwiseTile + j * 8 + lane % 8) * kCellBytes);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    uint32_t a[2][2][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        ptx::load_matrices(
            a[half][step],
            queries + half * kHalfBytes +
                ((2 * step + lane / 16) * kPairwiseTile + i * 16 + lane % 16) * kCellBytes);
      }
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const auto add_product = [&](float* sum, int own_half, int other_half) {
        const uint32_t (&other)[4] = b[j][other_half];
        ptx::mma_16x8x16(sum, a[own_half][0], other[0], other[1]);
        ptx::mma_16x8x16(sum, a[own_half][1], other[2], other[3]);
      };
      float first[4] = {};
      float second[4] = {};
      add_product(first, 0, 1);
      add_product(second, 1, 0);
#pragma unroll
      for (int e = 0; e < 4; ++e) first[e] += second[e];
      add_product(first, 0, 0);
#pragma unroll
      for (int e = 0; e < 4; ++e) sums[i][j][e] += first[e];
    }
  }
}

__device__ __forceinline__ void multiply(Sums& sums, const char* queries, const char* rows,
                                         int slices, uint32_t base) {
  const auto feed = [&](int slice) {
    if (slice < slices) {
      const uint32_t stage = base + slice % kStages * kStageBytes;
#pragma unroll
      for (int i = 0; i < kSliceBytes / (kThreads * 16); ++i) {
        const int offset = (i * kThreads + threadIdx.x) * 16;
        ptx::copy_16_async(stage + offset, queries + slice * kSliceBytes + offset);
        ptx::copy_16_async(stage + kSliceBytes + offset, rows + slice * kSliceBytes + offset);
      }
    }
    ptx::commit_copies();
  };
  const int warp = threadIdx.x / kWarp;
  for (int slice = 0; slice < kStages - 1; ++slice) feed(slice);
  for (int slice = 0; slice < slices; ++slice) {
    // Past this barrier the slice has arrived, and the stage before it is free to refill.
    ptx::wait_for_copies<kStages - 2>();
    __syncthreads();
    feed(slice + kStages - 1);
    const uint32_t stage = base + slice % kStages * kStageBytes;
    multiply_slice(sums, stage + warp / 4 * 64 * kCellBytes,
                   stage + kSliceBytes + warp % 4 * 32 * kCellBytes);
  }
}

// NaN where the pair must be redone.
template <Metric::Kind kMetric>
__device__ __forceinline__ float distance_of(float sum, SplitRow query, SplitRow row,
                                             float least_share) {
  const float product = sum * (query.unit * row.unit);
  const float total = query.square + row.square;
  if constexpr (kMetric == Metric::InnerProduct) return fmaf(0, total, -product);
  const float square = fmaf(-2, product, total);
  if (!(square >= least_share * total)) return kNaN<float>;
  if constexpr (kMetric == Metric::Cosine) return fminf(square / 2, 2);
  return kMetric == Metric::Euclidean ? ptx::rough_root(square) : square;
}

struct Tile {
  Span queries;  // Both reach to the end of the item.
  Span rows;
  float* distances;
};

template <Metric::Kind kMetric>
__device__ __noinline__ void redo(const Pairs<float>& pairs, Tile tile, const uint16_t* places,
                                  int count) {
  constexpr Term kTerm = kMetric == Metric::InnerProduct ? Term::Product
                         : kMetric == Metric::Cosine     ? Term::UnitDifference
                                                         : Term::Difference;
  constexpr int kLanes = 8;
  const int64_t width = pairs.query.width;
  for (int first = threadIdx.x / kWarp * (kWarp / kLanes); first < count;
       first += kThreads / kLanes) {
    const int place = places[min(first + lane_id() / kLanes, count - 1)];
    const Row<float> query = pairs.query[tile.queries.begin + place / kPairwiseTile];
    const Row<float> row = pairs.corpus[tile.rows.begin + place % kPairwiseTile];
    const float sum = sum_of_pair<kTerm, kLanes>(
        query, row, width, is_aligned(pairs.query) && is_aligned(pairs.corpus));
    if (threadIdx.x % kLanes != 0) continue;
    tile.distances[place / kPairwiseTile * pairs.k + place % kPairwiseTile] =
        distance_from_sum({kMetric, 0}, sum, query, row, width);
  }
}

template <Metric::Kind kMetric>
__global__ void __launch_bounds__(kThreads, 2)
    multiply_tiles(const __grid_constant__ Products work) {
  extern __shared__ __align__(128) char memory[];
  __shared__ __align__(16) SplitRow sides[2][kPairwiseTile];
  __shared__ int redone_count;
  const Pairs<float>& pairs = work.pairs;
  const PairwiseTiles::Place place = PairwiseTiles(pairs)[blockIdx.x];
  const Item item = pairs.items[place.item];
  const int slices = work.rows.slices_per_tile();
  const int64_t query_tile =
      item.query_begin / item.output.size * work.queries.tiles_per_part() + place.down;
  const int64_t row_tile = item.corpus_part * work.rows.tiles_per_part() + place.across;
  const int own = threadIdx.x % kPairwiseTile;
  sides[threadIdx.x / kPairwiseTile][own] =
      threadIdx.x < kPairwiseTile ? work.queries.rows[query_tile * kPairwiseTile + own]
                                  : work.rows.rows[row_tile * kPairwiseTile + own];
  __shared__ Tile shared_tile;
  if (threadIdx.x == 0) {
    const int64_t down = place.down * kPairwiseTile;
    const int64_t across = place.across * kPairwiseTile;
    redone_count = 0;
    shared_tile = {{item.query_begin + down, item.output.size - down},
                   {item.corpus.begin + across, pairs.k - across},
                   work.distances + (item.output.begin + down) * pairs.k + across};
  }

  Sums sums = {};
  multiply(sums, work.queries.slices + query_tile * slices * kSliceBytes,
           work.rows.slices + row_tile * slices * kSliceBytes, slices, ptx::shared_address(memory));

  // The error's share of the two squares, over the error that is allowed. Cosine's allowance is
  // absolute, so it only redoes what should be near 0.
  const float least_share = kMetric == Metric::Cosine ? 1e-3F : (6e-6F + slices * 0x1p-24F) / 1e-4F;
  const Tile tile = shared_tile;
  const int queries = min(tile.queries.size, int64_t{kPairwiseTile});
  const int rows = min(tile.rows.size, int64_t{kPairwiseTile});
  const int first_query = threadIdx.x / kWarp / 4 * 64 + lane_id() / 4;
  const int first_row = threadIdx.x / kWarp % 4 * 32 + lane_id() % 4 * 2;
  const bool is_whole = rows == kPairwiseTile && pairs.k % 2 == 0;
  uint32_t cancelled[2] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int query = first_query + 8 * i;
    if (query >= queries) break;
    float* target = tile.distances + query * pairs.k + first_row;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      float pair[2];
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        pair[e] = distance_of<kMetric>(sums[i / 2][j][i % 2 * 2 + e], sides[0][query],
                                       sides[1][first_row + 8 * j + e], least_share);
        if (isnan(pair[e])) cancelled[i / 4] |= 1U << (i % 4 * 8 + j * 2 + e);
      }
      if (is_whole) {
        __stcs(reinterpret_cast<float2*>(target + 8 * j), float2{pair[0], pair[1]});
      } else {
        if (first_row + 8 * j < rows) target[8 * j] = pair[0];
        if (first_row + 8 * j + 1 < rows) target[8 * j + 1] = pair[1];
      }
    }
  }

  // Room of its own would not fit on cards with 99 KiB. Slower warps may still read the last slice,
  // but every warp has left the stage after it.
  auto* redone = reinterpret_cast<uint16_t*>(memory + slices % kStages * kStageBytes);
  for (uint64_t bits = uint64_t{cancelled[1]} << 32 | cancelled[0]; bits != 0; bits &= bits - 1) {
    const int bit = __ffsll(bits) - 1;
    const int row = first_row + bit % 8 / 2 * 8 + bit % 2;
    if (row >= rows) continue;
    const int slot = atomicAdd(&redone_count, 1);
    if (slot >= kMaxRedone) break;
    redone[slot] = (first_query + bit / 8 * 8) * kPairwiseTile + row;
  }
  __syncthreads();
  const int count = redone_count;
  if (threadIdx.x == 0) work.failed[blockIdx.x] = count > kMaxRedone;
  if (count > 0 && count <= kMaxRedone) redo<kMetric>(pairs, tile, redone, count);
}

#else

template <Metric::Kind kMetric>
__global__ void __launch_bounds__(kWarp, 1) multiply_tiles(const __grid_constant__ Products) {
  __trap();
}

#endif

template <Metric::Kind kMetric>
void launch(const Products& work, Device device) {
  constexpr int kBytes = kStages * kStageBytes;
  SharedMemoryKernel<multiply_tiles<kMetric>, kBytes>::launch(PairwiseTiles(work.pairs).count,
                                                              kThreads, kBytes, device, work);
}

}  // namespace

bool has_split_products(Device device) {
  return has_body<multiply_tiles<Metric::Euclidean>>(device);
}

void launch_split_products(const Pairs<float>& pairs, const SplitRows& queries,
                           const SplitRows& rows, bool* failed, float* distances, Device device) {
  const Products work = {pairs, queries, rows, failed, distances};
  if (pairs.metric == Metric::Euclidean) launch<Metric::Euclidean>(work, device);
  if (pairs.metric == Metric::SqEuclidean) launch<Metric::SqEuclidean>(work, device);
  if (pairs.metric == Metric::Cosine) launch<Metric::Cosine>(work, device);
  if (pairs.metric == Metric::InnerProduct) launch<Metric::InnerProduct>(work, device);
}

}  // namespace torch_knn::cuda
