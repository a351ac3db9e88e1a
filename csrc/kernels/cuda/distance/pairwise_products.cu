// A thread block takes one tile of the distances.

#include "kernels/cuda/distance/measure.cuh"
#include "kernels/cuda/distance/pairwise.h"
#include "kernels/cuda/tile/gemm.cuh"

namespace torch_knn::cuda {
namespace {

// Redoing this many pairs takes about as long as doing the whole tile by differences.
constexpr int kMaxFallbackPairs = 768;

struct Products {
  Pairs<float> pairs;
  SplitRows queries;
  SplitRows rows;
  bool* failed;
  float* distances;
};

struct OneTile {
  using Work = Products;

  static constexpr bool kHasOneTurn = true;
  static constexpr int begin = 0;
  static constexpr int end = 1;

  PairwiseTiles::Place place;
  Item item;
  int64_t of_queries;
  int64_t of_rows;

  __device__ explicit OneTile(const Products& work)
      : place(PairwiseTiles(work.pairs)[blockIdx.x]),
        item(work.pairs.items[place.item]),
        of_queries(item.query_begin / item.output.size * work.queries.tiles_per_part() +
                   place.down),
        of_rows(item.corpus_part * work.rows.tiles_per_part() + place.across) {}

  __host__ __device__ static int steps(const Products& work) { return work.rows.steps(); }
  __device__ static int tile_at(int turn) { return turn; }

  __device__ const char* query_tile(const Products& work, int /*which*/) const {
    return work.queries.tiles + of_queries * steps(work) * kStepBytes;
  }

  __device__ const char* corpus_tile(const Products& work, int /*tile*/) const {
    return work.rows.tiles + of_rows * steps(work) * kStepBytes;
  }
};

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
  return kMetric == Metric::Euclidean ? ptx::sqrt_approx(square) : square;
}

struct Tile {
  Span queries;  // Both reach to the end of the item.
  Span rows;
  float* distances;
};

template <Metric::Kind kMetric>
__device__ __noinline__ void measure_fallback(const Pairs<float>& pairs, Tile tile,
                                              const uint16_t* places, int count) {
  constexpr Term kTerm = kMetric == Metric::InnerProduct ? Term::Product
                         : kMetric == Metric::Cosine     ? Term::UnitDifference
                                                         : Term::Difference;
  constexpr int kLanes = 8;
  const int64_t width = pairs.query.width;
  for (int first = threadIdx.x / kWarp * (kWarp / kLanes); first < count;
       first += mma::kThreads<SplitFp16> / kLanes) {
    const int place = places[min(first + lane_id() / kLanes, count - 1)];
    const TypedRow<float> query = pairs.query[tile.queries.begin + place / kTileRows];
    const TypedRow<float> row = pairs.corpus[tile.rows.begin + place % kTileRows];
    const float sum = sum_of_pair<kTerm, kLanes>(
        query, row, width, is_aligned(pairs.query) && is_aligned(pairs.corpus));
    if (threadIdx.x % kLanes != 0) continue;
    tile.distances[place / kTileRows * pairs.k + place % kTileRows] =
        distance_from_sum({kMetric, 0}, sum, query, row, width);
  }
}

// In shared memory, to leave the registers to the main loop.
struct alignas(16) TileState {
  SplitRow sides[2][kTileRows];
  Tile tile;
  int fallback_count;
};
static_assert(sizeof(TileState) <= kSplitStaticBytes);

// Stores the distances, and then redoes by differences those that cancelled.
template <Metric::Kind kMetric>
class StoreDistances {
 public:
  __device__ StoreDistances(const Products& work, const OneTile& own, int /*first_query*/) {
    const int row = threadIdx.x % kTileRows;
    state().sides[threadIdx.x / kTileRows][row] =
        threadIdx.x < kTileRows ? work.queries.rows[own.of_queries * kTileRows + row]
                                : work.rows.rows[own.of_rows * kTileRows + row];
    if (threadIdx.x != 0) return;
    const int64_t down = own.place.down * kTileRows;
    const int64_t across = own.place.across * kTileRows;
    state().fallback_count = 0;
    state().tile = {{own.item.query_begin + down, own.item.output.size - down},
                    {own.item.corpus.begin + across, work.pairs.k - across},
                    work.distances + (own.item.output.begin + down) * work.pairs.k + across};
  }

  __device__ __forceinline__ void take(const SplitFp16::Fragment& sums, const Products& work,
                                       const OneTile&, int /*tile*/) {
    const Pairs<float>& pairs = work.pairs;
    const int slices = work.rows.slices();
    // The error's share of the two squares, over the error that is allowed. Cosine's allowance is
    // absolute, so it only redoes what should be near 0.
    const float least_share =
        kMetric == Metric::Cosine ? 1e-3F : (6e-6F + slices * 0x1p-24F) / 1e-4F;
    const Tile tile = state().tile;
    const int queries = min(tile.queries.size, int64_t{kTileRows});
    const int rows = min(tile.rows.size, int64_t{kTileRows});
    const int first_query = own_query();
    const int first_row = own_row();
    const bool is_whole = rows == kTileRows && pairs.k % 2 == 0;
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
          pair[e] = distance_of<kMetric>(sums[i / 2][j][i % 2 * 2 + e], state().sides[0][query],
                                         state().sides[1][first_row + 8 * j + e], least_share);
          if (isnan(pair[e])) cancelled_[i / 4] |= 1U << (i % 4 * 8 + j * 2 + e);
        }
        if (is_whole) {
          __stcs(reinterpret_cast<float2*>(target + 8 * j), float2{pair[0], pair[1]});
        } else {
          if (first_row + 8 * j < rows) target[8 * j] = pair[0];
          if (first_row + 8 * j + 1 < rows) target[8 * j + 1] = pair[1];
        }
      }
    }
  }

  __device__ __forceinline__ void share(char* spare) const {
    for (uint64_t bits = uint64_t{cancelled_[1]} << 32 | cancelled_[0]; bits != 0;
         bits &= bits - 1) {
      const int bit = __ffsll(bits) - 1;
      const int row = own_row() + bit % 8 / 2 * 8 + bit % 2;
      if (row >= state().tile.rows.size) continue;
      const int slot = atomicAdd(&state().fallback_count, 1);
      if (slot >= kMaxFallbackPairs) break;
      reinterpret_cast<uint16_t*>(spare)[slot] = (own_query() + bit / 8 * 8) * kTileRows + row;
    }
  }

  __device__ __forceinline__ void finish(const Products& work, const OneTile&,
                                         const char* spare) const {
    const int count = state().fallback_count;
    if (threadIdx.x == 0) work.failed[blockIdx.x] = count > kMaxFallbackPairs;
    if (count == 0 || count > kMaxFallbackPairs) return;
    measure_fallback<kMetric>(work.pairs, state().tile, reinterpret_cast<const uint16_t*>(spare),
                              count);
  }

 private:
  __device__ static TileState& state() {
    __shared__ TileState only;
    return only;
  }

  __device__ static int own_query() {
    return SplitFp16::first_query(threadIdx.x / kWarp) + lane_id() / 4;
  }
  __device__ static int own_row() {
    return SplitFp16::first_row(threadIdx.x / kWarp) + lane_id() % 4 * 2;
  }

  uint32_t cancelled_[2] = {};
};

template <Metric::Kind kMetric>
void launch(const Products& work, Device device) {
  TileGemm<SplitFp16, OneTile, StoreDistances<kMetric>>::launch_mma(
      work, PairwiseTiles(work.pairs).count, device);
}

}  // namespace

void launch_split_products(const Pairs<float>& pairs, const SplitRows& queries,
                           const SplitRows& rows, bool* failed, float* distances, Device device) {
  const Products work = {pairs, queries, rows, failed, distances};
  if (pairs.metric == Metric::Euclidean) launch<Metric::Euclidean>(work, device);
  if (pairs.metric == Metric::SqEuclidean) launch<Metric::SqEuclidean>(work, device);
  if (pairs.metric == Metric::Cosine) launch<Metric::Cosine>(work, device);
  if (pairs.metric == Metric::InnerProduct) launch<Metric::InnerProduct>(work, device);
}

}  // namespace torch_knn::cuda
