// A block keeps its tile's queries in shared memory. Each warp streams its part of the list from
// the store straight into registers, so warps never wait for one another. Lane l holds four
// consecutive columns of row l / 4 on both sides, which permutes a product's terms alike.

#include "kernels/cuda/core/ptx.cuh"
#include "kernels/cuda/core/shared_memory.cuh"
#include "kernels/cuda/distance/measure.cuh"
#include "kernels/cuda/index/ivf/coded_row.cuh"
#include "kernels/cuda/index/ivf/scan.h"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = kPartsPerBlock * kWarp;

#if __CUDA_ARCH__ >= 800

constexpr int kProducts = kMaxTilePairs / kPairsPerProduct;
constexpr int kStepColumns = 16;
constexpr int kSliceSteps = kListSliceColumns / kStepColumns;
// Below this squared norm, nothing overflows.
constexpr float kMaxSquare = 0x1p100F;
// The key of a row that takes no part. It is finite, so that it can carry a mark.
constexpr float kNoKey = 0x1p126F;

struct Pair {
  int64_t group;
  int32_t number;
  float square;
  float centre_product;
};

// Subtracts the centre, adds up the squares, and rounds.
__device__ __forceinline__ uint2 pack(Vec4<float> vec, float inverse_norm, Vec4<float> centre,
                                      float& square) {
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) {
    vec.values[i] = fmaf(vec.values[i], inverse_norm, -centre.values[i]);
    square = fmaf(vec.values[i], vec.values[i], square);
  }
  return {ptx::cvt_bf16x2(vec.values[0], vec.values[1]),
          ptx::cvt_bf16x2(vec.values[2], vec.values[3])};
}

__device__ __forceinline__ int column_of(int slice, int step) {
  return slice * kListSliceColumns + step * kStepColumns + threadIdx.x % 4 * kVecSize;
}

template <bool kAligned, class AnyRow>
__device__ __forceinline__ Vec4<float> load_or_zero(const AnyRow& row, int column, int width) {
  return column < width ? load_vec4(row, column, width, kAligned) : Vec4<float>{};
}

// Fragments lie as [slice][product][step][lane]. Under the inner product, queries are not centred.
template <bool kAligned>
__device__ void stage_queries(const ivf::ListSearch& search, const ListScan& scan, PairTile tile,
                              int products, uint4* fragments, Pair* pairs) {
  const int width = search.query.width;
  const float* centroid = search.store.centroid(tile.list);
  const bool centres = search.metric != Metric::InnerProduct;
  for (int product = threadIdx.x / kWarp; product < products; product += kPartsPerBlock) {
    const int first = product * kPairsPerProduct + lane_id() / 4;
    Pair own[2] = {};
    Row<float> rows[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      own[half].number = scan.grouped[tile.first + min(first + 8 * half, tile.size - 1)];
      const int query = own[half].number / static_cast<int>(search.n_probe);
      own[half].group = search.query_labels.query_group(query);
      rows[half] = search.query[query];
    }
    for (int slice = 0; slice * kListSliceColumns < width; ++slice) {
      Vec4<float> vecs[kSliceSteps][2];
#pragma unroll
      for (int i = 0; i < 2 * kSliceSteps; ++i) {
        vecs[i / 2][i % 2] = load_or_zero<kAligned>(rows[i % 2], column_of(slice, i / 2), width);
      }
#pragma unroll
      for (int step = 0; step < kSliceSteps; ++step) {
        const Vec4<float> centre = load_or_zero<kAligned>(centroid, column_of(slice, step), width);
        uint2 packed[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const Vec4<float> vec = vecs[step][half];
          packed[half] = pack(vec, rows[half].inverse_norm, centres ? centre : Vec4<float>{},
                              own[half].square);
#pragma unroll
          for (int i = 0; i < kVecSize; ++i) {
            own[half].centre_product =
                fmaf(vec.values[i], centre.values[i], own[half].centre_product);
          }
        }
        fragments[((slice * products + product) * kSliceSteps + step) * kWarp + lane_id()] = {
            packed[0].x, packed[1].x, packed[0].y, packed[1].y};
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      own[half].square = sum_lanes<4>(own[half].square);
      own[half].centre_product = sum_lanes<4>(own[half].centre_product);
      if (threadIdx.x % 4 == 0) pairs[first + 8 * half] = own[half];
    }
  }
}

// The three least keys of a set. A key is half a squared distance, less the query's share of it,
// and its low byte is its row's mark.
struct Podium {
  float first;
  float second;
  float third;

  __device__ __forceinline__ void take(float key) {
    third = fminf(third, fmaxf(second, key));
    second = fminf(second, fmaxf(first, key));
    first = fminf(first, key);
  }
};

__device__ __forceinline__ float with_mark(float value, uint32_t mark) {
  return __uint_as_float(__byte_perm(__float_as_uint(value), mark, 0x3214));
}

// Turns keys into scores.
struct SetBounds {
  Metric::Kind metric;
  float error;  // Of a squared distance, relative to the sum of the two squared norms.
  float underflow;

  __device__ explicit SetBounds(const ivf::ListSearch& search)
      : metric(search.metric.kind),
        error(1.03F * 0x1p-7F +
              (3 * round_up(search.query.width, kListSliceColumns) + 32) * 0x1p-24F),
        // The distance function rounds unit vectors before it subtracts, and `pack` does not.
        underflow(metric == Metric::Cosine ? 0x1p-30F : (search.query.width + 1) * 0x1p-120F) {}

  __device__ float bias(float square) const {
    return metric == Metric::InnerProduct ? 0 : (1 - error) / 2 * square;
  }

  // `widest` and `centre` are norms: of the set's longest centred row, and of the centroid.
  __device__ float offset(const Pair& pair, float widest, float centre) const {
    if (metric != Metric::InnerProduct) return (1 - error) * pair.square - underflow;
    const float slack = error * widest + (error - 0x1p-7F) * centre;
    return -pair.centre_product - norm_of(pair.square) * slack - underflow;
  }

  __device__ float norm_of(float square) const { return sqrtf(square + underflow); }

  __device__ float score(float key, float offset) const {
    if (key >= kNoKey / 2) return -kNoKey;
    if (metric == Metric::InnerProduct) return -(key + offset);
    const float square = fmaxf(fmaf(2, key, offset), 0);
    if (metric == Metric::Euclidean) return -ptx::sqrt_approx(square);
    return metric == Metric::Cosine ? -square / 2 : -square;
  }

  // Raises the score by more than the mark can lower it.
  __device__ static float marked(float score, float key) {
    return with_mark(fmaf(fabsf(score), 0x1p-14F, score) + 0x1p-120F, __float_as_uint(key));
  }
};

template <bool kCoded>
__device__ __forceinline__ auto stored_row(const ivf::Store& store, int64_t slot, int64_t list) {
  if constexpr (kCoded) {
    return CodedRow{&store, slot, list, store.inverse_norm(slot)};
  } else {
    return Row<float>{store.values(slot), store.inverse_norm(slot)};
  }
}

// A lane's share of one slice of its two rows. A whole slice needs no checks.
template <bool kAligned, bool kWhole, class AnyRow>
__device__ __forceinline__ void pack_slice(const AnyRow (&rows)[2], const float* centroid,
                                           int slice, int width, uint2 (&packed)[kSliceSteps][2],
                                           float (&squares)[2]) {
  const auto load = [&](const auto& row, int step) {
    const int column = column_of(slice, step);
    return kWhole ? load_vec4(row, column, width, kAligned)
                  : load_or_zero<kAligned>(row, column, width);
  };
  Vec4<float> vecs[kSliceSteps][2];
#pragma unroll
  for (int i = 0; i < 2 * kSliceSteps; ++i) vecs[i / 2][i % 2] = load(rows[i % 2], i / 2);
#pragma unroll
  for (int step = 0; step < kSliceSteps; ++step) {
    const Vec4<float> centre = load(centroid, step);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      packed[step][half] = pack(vecs[step][half], rows[half].inverse_norm, centre, squares[half]);
    }
  }
}

template <bool kCoded, bool kAligned, bool kGroups>
__global__ void __launch_bounds__(kThreads, 3)
    scan_lists(const __grid_constant__ ivf::ListSearch search, const ListScan scan) {
  extern __shared__ uint4 fragments[];
  __shared__ Pair pairs[kMaxTilePairs];
  static_assert(sizeof(pairs) <= kListScanStaticBytes);
  const int blocks_per_tile = scan.parts / kPartsPerBlock;
  if (blockIdx.x / blocks_per_tile >= scan.totals[0]) return;
  const PairTile tile = scan.tiles[blockIdx.x / blocks_per_tile];
  const ivf::Store& store = search.store;
  const Span list = store.span(tile.list);
  const int part = blockIdx.x % blocks_per_tile * kPartsPerBlock + threadIdx.x / kWarp;
  const int lane = lane_id();
  const int width = store.width;
  const float* centroid = store.centroid(tile.list);
  const int64_t stride = int64_t{scan.parts} * kRunRows;

  const auto prefetch_run = [&](int64_t first) {
    const int64_t words = min(list.size - first, int64_t{kRunRows}) * store.words;
    for (int word = lane * 32; word < words; word += kWarp * 32) {
      ptx::prefetch_l2(store.codes + (list.begin + first) * store.words + word);
    }
  };
  prefetch_run(part * kRunRows);

  const int products = (tile.size + kPairsPerProduct - 1) / kPairsPerProduct;
  stage_queries<kAligned>(search, scan, tile, products, fragments, pairs);
  __syncthreads();

  const SetBounds bounds(search);
  Podium podiums[2 * kProducts];
#pragma unroll
  for (Podium& podium : podiums) podium = {kNoKey, kNoKey, kNoKey};
  float widest = 0;
  uint32_t mark = 0;
  for (int64_t first = part * kRunRows; first < list.size; first += stride, mark += 4) {
    prefetch_run(first + stride);
    const int64_t slots[2] = {list.begin + min(first + lane / 4, list.size - 1),
                              list.begin + min(first + lane / 4 + 8, list.size - 1)};
    const int64_t ids[2] = {__ldg(store.ids + slots[0]), __ldg(store.ids + slots[1])};
    const decltype(stored_row<kCoded>(store, 0, 0)) rows[2] = {
        stored_row<kCoded>(store, slots[0], tile.list),
        stored_row<kCoded>(store, slots[1], tile.list)};
    float sums[kProducts][2][4] = {};
    float squares[2] = {};
    for (int slice = 0; slice * kListSliceColumns < width; ++slice) {
      uint2 packed[kSliceSteps][2];
      if (kAligned && !kCoded && (slice + 1) * kListSliceColumns <= width) {
        pack_slice<kAligned, true>(rows, centroid, slice, width, packed, squares);
      } else {
        pack_slice<kAligned, false>(rows, centroid, slice, width, packed, squares);
      }
      const uint4* queries = fragments + slice * products * kSliceSteps * kWarp + lane;
#pragma unroll
      for (int product = 0; product < kProducts; ++product) {
        if (product >= products) break;
#pragma unroll
        for (int step = 0; step < kSliceSteps; ++step) {
          const uint4 fragment = queries[(product * kSliceSteps + step) * kWarp];
          ptx::mma_m16n8k16_bf16(sums[product][0], fragment, packed[step][0]);
          ptx::mma_m16n8k16_bf16(sums[product][1], fragment, packed[step][1]);
        }
      }
    }

    // A lane's sums are of other rows than those it loaded.
    float biases[4];
    int64_t groups[4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool takes_part =
          first + lane / 4 + 8 * half < list.size && search.takes_part(ids[half]);
      const float square = fminf(sum_lanes<4>(squares[half]), kMaxSquare);
      const int64_t group = kGroups && takes_part ? search.id_labels.corpus_group(ids[half]) : -1;
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        const int source = (lane % 4 * 2 + c) * 4;
        const float own = __shfl_sync(kAllLanes, takes_part ? square : -square - 1, source);
        // A row that takes no part can still overflow the products.
        widest = fmaxf(widest, own < -kMaxSquare / 2 ? kMaxSquare : own);
        biases[2 * half + c] = own < 0 ? kNoKey : bounds.bias(own);
        if constexpr (kGroups) groups[2 * half + c] = __shfl_sync(kAllLanes, group, source);
      }
    }
#pragma unroll
    for (int product = 0; product < kProducts; ++product) {
      if (product >= products) break;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int64_t group =
            kGroups ? pairs[product * kPairsPerProduct + 8 * half + lane / 4].group : 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float key = biases[i] - sums[product][i / 2][2 * half + i % 2];
          if (kGroups && (group == groups[i]) != search.same_group) key = kNoKey;
          podiums[2 * product + half].take(with_mark(key, mark + i));
        }
      }
    }
  }

  float centre = 0;
  for (int column = lane; search.metric == Metric::InnerProduct && column < width;
       column += kWarp) {
    centre = fmaf(centroid[column], centroid[column], centre);
  }
  centre = sum_lanes<kWarp>(centre);
  const bool is_bounded = widest < kMaxSquare && centre < kMaxSquare;
  widest = bounds.norm_of(widest);
  centre = bounds.norm_of(centre);
#pragma unroll
  for (int i = 0; i < 2 * kProducts; ++i) {
    if (8 * i + lane / 4 >= tile.size) break;
    const Pair pair = pairs[8 * i + lane / 4];
    const Podium podium = podiums[i];
    const float offset = bounds.offset(pair, widest, centre);
    const auto score = [&](float key) {
      return is_bounded && pair.square < kMaxSquare ? bounds.score(key, offset) : kUnbounded;
    };
    const int64_t set = int64_t{pair.number} * scan.sets() + part * kSetsPerPart + lane % 4;
    scan.best[set] = score(podium.first);
    scan.runners_up[set] = {SetBounds::marked(score(podium.second), podium.first),
                            SetBounds::marked(score(podium.third), podium.second)};
  }
}

#else

template <bool kCoded, bool kAligned, bool kGroups>
__global__ void __launch_bounds__(kWarp, 1)
    scan_lists(const __grid_constant__ ivf::ListSearch, const ListScan) {
  __trap();
}

#endif

template <auto kKernel>
void launch(const ivf::ListSearch& search, const ListScan& scan, Device device) {
  SharedMemoryKernel<kKernel, kListScanSharedBytes>::launch(
      scan.max_tiles * (scan.parts / kPartsPerBlock), kThreads,
      scan.tile_pairs * pair_bytes(search.query.width), device, search, scan);
}

}  // namespace

void launch_list_scan(const ivf::ListSearch& search, const ListScan& scan, Device device) {
  visit_either(search.store.storage != ivf::Storage::Float32, [&](auto coded) {
    visit_either(is_aligned(search), [&](auto aligned) {
      visit_either(search.query_labels.groups != nullptr, [&](auto groups) {
        launch<scan_lists<coded.value, aligned.value, groups.value>>(search, scan, device);
      });
    });
  });
}

}  // namespace torch_knn::cuda
