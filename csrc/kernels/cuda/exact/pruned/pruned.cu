#include "kernels/cuda/core/instruction_sets.cuh"
#include "kernels/cuda/core/shared_memory.cuh"
#include "kernels/cuda/distance/measure.cuh"
#include "kernels/cuda/exact/filter/thresholds.cuh"
#include "kernels/cuda/exact/pruned/pruned.h"
#include "kernels/cuda/select/near_kth_highest.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = kPrunedQueries * kTeamLanes;

// A block takes a query. NaN admits no pair, and -inf admits all.
__global__ void __launch_bounds__(kThreads)
    set_pruning_thresholds(const __grid_constant__ FilterWork<float> work,
                           const ProductMatrix matrix) {
  const Slot& slot = work.chunk.slots[blockIdx.x];
  float threshold = slot.state == QueryState::Unpackable ? -kInfinity<float> : kNaN<float>;
  if (slot.state == QueryState::Packed) {
    const auto lower_score = [products = matrix.values + blockIdx.x * matrix.columns,
                              biases = work.corpus.lower_bias](int i) {
      return products[i] + biases[i];
    };
    threshold =
        threshold_from_score(work, slot,
                             near_kth_highest(lower_score, matrix.columns,
                                              pairs_needed(work.search), own_bucket_table()));
  }
  if (threadIdx.x == 0) work.chunk.thresholds[blockIdx.x] = threshold;
}

#if __CUDA_ARCH__ >= 800

constexpr int kHalfRows = kTileRows / 2;
constexpr int kBlockVecs = kSumBlock / kVecSize;
constexpr int kChains = 4;
constexpr int kLaneVecs = kBlockVecs / kTeamLanes;

struct Shared {
  Vec4<float> halves[2][kHalfRows][kBlockVecs];  // One is read while the other arrives.
  // For each query and half, a list of the chosen rows and their totals.
  double totals[kPrunedQueries][2][kHalfRows];
  uint8_t places[kPrunedQueries][2][kHalfRows];
};

static_assert(sizeof(Shared) == kPrunedSharedBytes);

__device__ int team() { return threadIdx.x / kTeamLanes; }
__device__ int member() { return threadIdx.x % kTeamLanes; }

// This lane's share of a block of columns. Those past the width are 0, and add nothing.
__device__ __forceinline__ void load_block(TypedRow<float> row, int width, bool aligned, int begin,
                                           Vec4<float> (&vecs)[kLaneVecs]) {
  row.visit([&](const auto* values) {
    const auto load = [&](bool is_whole) {
#pragma unroll
      for (int i = 0; i < kLaneVecs; ++i) {
        const int column = begin + (i * kTeamLanes + member()) * kVecSize;
        vecs[i] = column < width ? load_vec4(values, column, width, is_whole) : Vec4<float>{};
      }
    };
    aligned ? load(true) : load(false);
  });
}

// For rows that cannot be copied as they are.
__device__ __noinline__ void convert_block(TypedRow<float> row, int width, bool aligned, int begin,
                                           Vec4<float>* target) {
  Vec4<float> vecs[kLaneVecs];
  load_block(row, width, aligned, begin, vecs);
#pragma unroll
  for (int i = 0; i < kLaneVecs; ++i) target[i * kTeamLanes + member()] = vecs[i];
}

// A team has a query. It sums its pairs in the order of measure.cuh, a block of columns at a time.
template <Term kTerm>
class PrunedTile {
 public:
  __device__ PrunedTile(const Search<float>& search, TypedRow<float> query, int64_t first_row,
                        Shared& shared)
      : search_(search), query_(query), first_row_(first_row), shared_(shared) {}

  // Adds up the totals of the lists, which have these sizes.
  __device__ __forceinline__ void sum(const int (&sizes)[2]) const {
    request(0, 0);
    Vec4<float> next[kLaneVecs];
    load_query(0, next);
#pragma unroll 1
    for (int begin = 0; begin < search_.query.width; begin += kSumBlock) {
      Vec4<float> own[kLaneVecs];
#pragma unroll
      for (int i = 0; i < kLaneVecs; ++i) own[i] = scaled(next[i], query_.inverse_norm);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        ptx::cp_async_wait_group<0>();
        __syncthreads();
        if (half == 0) {
          request(1, begin);
        } else if (begin + kSumBlock < search_.query.width) {
          request(0, begin + kSumBlock);
          load_query(begin + kSumBlock, next);
        }
        add_half(half, sizes[half], own);
      }
    }
    __syncwarp();
  }

 private:
  __device__ static Vec4<float> scaled(Vec4<float> vec, float inverse_norm) {
#pragma unroll
    for (float& value : vec.values)
      value = kTerm == Term::UnitDifference ? value * inverse_norm : value;
    return vec;
  }

  __device__ int64_t row_at(int place) const {
    return min(first_row_ + place, search_.corpus.rows - 1);
  }

  __device__ __forceinline__ void load_query(int begin, Vec4<float> (&vecs)[kLaneVecs]) const {
    load_block(query_, search_.query.width, is_aligned(search_.query), begin, vecs);
  }

  __device__ __forceinline__ void request(int half, int begin) const {
    static_assert(kHalfRows == kPrunedQueries, "a team copies a row");
    const TypedRow<float> row = search_.corpus[row_at(half * kHalfRows + team())];
    const bool aligned = is_aligned(search_.corpus);
    if (row.is_narrow() || !aligned)
      return convert_block(row, search_.corpus.width, aligned, begin, shared_.halves[half][team()]);
    const float* values = row.values() + begin;
#pragma unroll
    for (int i = 0; i < kLaneVecs; ++i) {
      const int vec = i * kTeamLanes + member();
      Vec4<float>& target = shared_.halves[half][team()][vec];
      if (begin + vec * kVecSize < search_.query.width) {
        ptx::cp_async_16(ptx::shared_address(&target), values + vec * kVecSize);
      } else {
        target = {};
      }
    }
    ptx::cp_async_commit_group();
  }

  // One pair's sum is a chain, so several are summed side by side.
  __device__ __forceinline__ void add_four(int half, uint32_t places,
                                           const Vec4<float> (&own)[kLaneVecs], float* sums) const {
    const Vec4<float>* rows[kChains];
    float inverse_norms[kChains] = {};
#pragma unroll
    for (int r = 0; r < kChains; ++r) {
      const int place = places >> 8 * r & 0xff;
      rows[r] = shared_.halves[half][place] + member();
      if (kTerm == Term::UnitDifference)
        inverse_norms[r] = search_.corpus.inverse_norms[row_at(half * kHalfRows + place)];
    }
#pragma unroll
    for (int i = 0; i < kLaneVecs; ++i) {
#pragma unroll
      for (int r = 0; r < kChains; ++r) {
        const Vec4<float> other = scaled(rows[r][i * kTeamLanes], inverse_norms[r]);
#pragma unroll
        for (int j = 0; j < kVecSize; ++j)
          sums[r] = add_term<kTerm>(sums[r], own[i].values[j], other.values[j]);
      }
    }
  }

  __device__ __forceinline__ void add_half(int half, int size,
                                           const Vec4<float> (&own)[kLaneVecs]) const {
    const auto* places = reinterpret_cast<const uint2*>(shared_.places[team()][half]);
#pragma unroll 1
    for (int first = 0; __any_sync(kAllLanes, first < size); first += kTeamLanes) {
      const uint2 eight = places[first / kTeamLanes];
      float sums[kTeamLanes] = {};
      if (first < size) add_four(half, eight.x, own, sums);
      if (first + kChains < size) add_four(half, eight.y, own, sums + kChains);
      shared_.totals[team()][half][first + member()] += detail::join_lanes<kTerm, kTeamLanes>(sums);
    }
  }

  const Search<float>& search_;
  TypedRow<float> query_;
  int64_t first_row_;
  Shared& shared_;
};

#endif

template <Term kTerm>
__global__ void __launch_bounds__(kHasMma ? kThreads : kWarp, 1)
    measure_pruned(const __grid_constant__ FilterWork<float> work, const ProductMatrix matrix,
                   int queries) {
#if __CUDA_ARCH__ >= 800
  // This many groups of queries go through the corpus together, and share its rows in the cache.
  constexpr int kBand = 12;
  extern __shared__ __align__(128) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Search<float>& search = work.search;
  const int tiles = matrix.columns / kTileRows;
  const int band_first = blockIdx.x / (kBand * tiles) * kBand;
  const int height = min(kBand, static_cast<int>(ceil_div(queries, kPrunedQueries)) - band_first);
  const int in_band = blockIdx.x - band_first * tiles;
  const int team = cuda::team();
  const int member = cuda::member();
  const int slot = (band_first + in_band % height) * kPrunedQueries + team;
  const int64_t offset = work.chunk.first_block * kBlockSlots + min(slot, queries - 1);
  const int64_t first_row = int64_t{in_band / height} * kTileRows;
  float* values = matrix.values + slot * matrix.columns + first_row;

  const float threshold = slot < queries ? work.chunk.thresholds[slot] : kNaN<float>;
  unsigned reaching = 0;
#pragma unroll
  for (int i = 0; i < kTileRows / kTeamLanes; ++i) {
    const int place = i * kTeamLanes + member;
    reaching |= unsigned((values[place] + work.corpus.upper_bias[first_row + place] >= threshold) &
                         (first_row + place < search.corpus.rows))
                << i;
    shared.totals[team][place / kHalfRows][place % kHalfRows] = 0;
    shared.places[team][place / kHalfRows][place % kHalfRows] = 0;
  }
  __syncwarp();
  int sizes[2] = {};
#pragma unroll
  for (int i = 0; i < kTileRows / kTeamLanes; ++i) {
    const int half = i * kTeamLanes / kHalfRows;
    const unsigned votes =
        __ballot_sync(kAllLanes, reaching >> i & 1) & 0xffU << (lane_id() - member);
    if (reaching >> i & 1)
      shared.places[team][half][sizes[half] + votes_before(votes)] =
          i * kTeamLanes % kHalfRows + member;
    sizes[half] += __popc(votes);
    values[i * kTeamLanes + member] = kNaN<float>;
  }

  const TypedRow<float> query = search.query[offset];
  PrunedTile<kTerm>(search, query, first_row, shared).sum(sizes);

  const Item item = search.items[0];
#pragma unroll 1
  for (int i = member; i < sizes[0] + sizes[1]; i += kTeamLanes) {
    const int half = i >= sizes[0];
    const int entry = i - half * sizes[0];
    const int place = half * kHalfRows + shared.places[team][half][entry];
    if (!search.is_eligible(item, offset, first_row + place)) continue;
    values[place] = search.rank(static_cast<float>(shared.totals[team][half][entry]), query,
                                search.corpus[first_row + place]);
  }
#else
  __trap();
#endif
}

}  // namespace

void launch_measure_pruned(const FilterWork<float>& work, ProductMatrix matrix, int64_t queries,
                           Device device) {
  const int threads = matrix.columns < 4096 ? kThreads / 4 : kThreads;
  set_pruning_thresholds<<<queries, threads, 0, device.stream>>>(work, matrix);
  const int64_t blocks = ceil_div(queries, kPrunedQueries) * (matrix.columns / kTileRows);
  visit_product_term(work.search.metric, [&](auto term) {
    SharedMemoryKernel<measure_pruned<term.value>, kAsMuchAsFits>::launch(
        blocks, kThreads, kPrunedSharedBytes, device, work, matrix, static_cast<int>(queries));
  });
}

}  // namespace torch_knn::cuda
