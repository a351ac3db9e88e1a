// A warp takes a set of rows against its share of the queries. Lane l reads rows l / 4 + 8 r.

#include <cuda_fp16.h>

#include "kernels/cuda/core/instruction_sets.cuh"
#include "kernels/cuda/core/ptx.cuh"
#include "kernels/cuda/core/shared_memory.cuh"
#include "kernels/cuda/core/vec4.cuh"
#include "kernels/cuda/core/warp.cuh"
#include "kernels/cuda/exact/fused/bounds.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = 128;

// Many queries would not stay in the L1 cache, so the block stages two slices of them.
template <int kValueBytes, int kGroups>
constexpr int kStagedBytes =
    kGroups > 4 ? 2 * kFusedSliceBytes / kValueBytes * kGroups * kFusedGroupQueries * 2 : 0;

#if __CUDA_ARCH__ >= 800

constexpr int kLaneRows = kFusedSetRows / 8;
constexpr int kLoads = kFusedSliceBytes / (4 * kCellBytes);

// A lane's share of its rows, two slices ahead. They pass through shared memory because the
// compiler would delay loads into registers. Each lane reads only what it copied, so there is no
// barrier.
class RowStream {
 public:
  __device__ RowStream(const TypedRows<float>& corpus, int64_t set) {
    __shared__ uint4 cells[2 * kLoads * kLaneRows][kThreads];
    cells_ = &cells[0][threadIdx.x];
    row_bytes_ = corpus.width * corpus.value_bytes;
    const int own_byte = lane_id() % 4 * kCellBytes;
    const int64_t first_row = set * kFusedSetRows + lane_id() / 4;
    rows_ = min(ceil_div(corpus.rows - first_row, 8), int64_t{kLaneRows});
    next_ = static_cast<const char*>(corpus.data) + first_row * row_bytes_ + own_byte;
    bytes_left_ = row_bytes_ - own_byte;
  }

  __device__ uint4& cell(int slice, int part, int r) const {
    return cells_[((slice % 2 * kLoads + part) * kLaneRows + r) * kThreads];
  }

  // Asks for the next slice, in place of this one.
  __device__ __forceinline__ void request(int slice) {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
#pragma unroll
      for (int part = 0; part < kLoads; ++part) {
        const int offset = part * 4 * kCellBytes;
        if (r < rows_ && offset < bytes_left_) {
          ptx::cp_async_16_ahead(ptx::shared_address(&cell(slice, part, r)),
                                 next_ + 8 * r * row_bytes_ + offset);
        }
      }
    }
    ptx::cp_async_commit_group();
    next_ += kFusedSliceBytes;
    bytes_left_ -= kFusedSliceBytes;
  }

  // Zeros past the row's end. Rows past the last hold anything.
  __device__ __forceinline__ uint4 read(int slice, int part, int r) const {
    const bool is_there = part * 4 * kCellBytes < bytes_left_ + 2 * kFusedSliceBytes;
    return is_there ? cell(slice, part, r) : uint4{};
  }

 private:
  uint4* cells_;
  const char* next_;
  int row_bytes_;
  int rows_;
  int bytes_left_;
};

// The eight values from this word on. The second kind of each size is bfloat16, or uint8.
template <int kValueBytes, bool kSecondKind>
__device__ __forceinline__ void unpack(const uint32_t* words, float (&values)[8]) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t word = words[i * kValueBytes / 4];
    if constexpr (kValueBytes == 4) {
      values[i] = __uint_as_float(word);
    } else if constexpr (kValueBytes == 2 && kSecondKind) {
      values[i] = __uint_as_float(i % 2 ? word & 0xffff0000U : word << 16);
    } else if constexpr (kValueBytes == 2) {
      values[i] = float(Float16{static_cast<uint16_t>(word >> i % 2 * 16)});
    } else {
      // A byte in the low bits of 2^23, which is quicker than a conversion.
      const uint32_t biased =
          __byte_perm(kSecondKind ? word : word ^ 0x80808080U, 0x4b000000U, 0x7440 + i % 4);
      values[i] = __uint_as_float(biased) - (kSecondKind ? 0x1p23F : 0x1p23F + 128);
    }
  }
}

template <int kGroups>
struct SetSums {
  float products[kLaneRows / 2][kGroups][4] = {};
  float squares[kLaneRows] = {};
  float centre_products[kLaneRows] = {};
  uint32_t any_bits[kLaneRows] = {};

  template <int kValueBytes, bool kSecondKind, bool kCosine>
  __device__ __forceinline__ void add(RowStream& rows, int slice, float scale,
                                      const Vec4<float>* centre, const uint4* queries) {
#pragma unroll
    for (int octet = 0; octet < 4 / kValueBytes; ++octet) {
      const Vec4<float> centres[2] = {centre[octet * 8], centre[octet * 8 + 1]};
      uint32_t halves[kLaneRows][4];
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) {
        const uint4 low = rows.read(slice, octet * kValueBytes / 2, r);
        const uint4 high = kValueBytes == 4 ? rows.read(slice, 1, r) : low;
        const uint32_t loaded[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        const uint32_t* words = loaded + octet * 2 * kValueBytes % 4;
        float values[8];
        unpack<kValueBytes, kSecondKind>(words, values);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float own_centre = centres[i / kVecSize].values[i % kVecSize];
          values[i] = kCosine ? values[i] * scale : fmaf(values[i], scale, own_centre);
          squares[r] = fmaf(values[i], values[i], squares[r]);
          if (kCosine) centre_products[r] = fmaf(values[i], own_centre, centre_products[r]);
          if (kCosine && i < 2 * kValueBytes) any_bits[r] |= words[i];
          if (i % 2) halves[r][i / 2] = ptx::cvt_f16x2(values[i - 1], values[i]);
        }
      }
      if (octet + 1 == 4 / kValueBytes) rows.request(slice);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const uint4 b = queries[(octet * kGroups + group) * kWarp];
#pragma unroll
        for (int step = 0; step < 2; ++step) {
#pragma unroll
          for (int r = 0; r < kLaneRows; r += 2) {
            const uint32_t a[4] = {halves[r][2 * step], halves[r + 1][2 * step],
                                   halves[r][2 * step + 1], halves[r + 1][2 * step + 1]};
            ptx::mma_m16n8k16_f16(products[r / 2][group], a, step ? b.z : b.x, step ? b.w : b.y);
          }
        }
      }
    }
  }
};

template <int kValueBytes, bool kSecondKind, bool kCosine, int kGroups>
__device__ __forceinline__ void sum_set(const FusedWork& work, int64_t set, int64_t first_slot,
                                        SetSums<kGroups>& sums) {
  constexpr int kOctets = 4 / kValueBytes;
  const float scale = *work.scale;
  const auto* centre = reinterpret_cast<const Vec4<float>*>(work.packed_centre) + lane_id() % 4 * 2;
  constexpr int kSliceCells = kOctets * kGroups * kWarp;
  constexpr bool kStages = kStagedBytes<kValueBytes, kGroups> > 0;
  extern __shared__ __align__(128) char memory[];
  auto* staged = reinterpret_cast<uint4*>(memory);
  const auto* queries =
      reinterpret_cast<const uint4*>(work.packed_queries + first_slot * work.padded_width() * 2);
  const auto request_queries = [&](int slice) {
#pragma unroll
    for (int first = 0; kStages && first < kSliceCells && slice < work.slices; first += kThreads) {
      const int cell = first + threadIdx.x;
      ptx::cp_async_16(ptx::shared_address(staged + slice % 2 * kSliceCells + cell),
                       queries + slice * kSliceCells + cell);
    }
    ptx::cp_async_commit_group();
  };
  RowStream rows(work.search.corpus, set);
  for (int slice = 0; slice < 2; ++slice) {
    rows.request(slice);
    request_queries(slice);
  }
#pragma unroll 1
  for (int slice = 0; slice < work.slices; ++slice) {
    ptx::cp_async_wait_group<2>();
    if (kStages) __syncthreads();
    const uint4* own = kStages ? staged + slice % 2 * kSliceCells : queries + slice * kSliceCells;
    sums.template add<kValueBytes, kSecondKind, kCosine>(
        rows, slice, scale, centre + slice * kOctets * 8, own + lane_id());
    if (kStages) __syncthreads();
    request_queries(slice + 2);
  }
}

__device__ __forceinline__ SetKeys merged(SetKeys first, SetKeys second) {
  return {max(first.best, second.best),
          max(min(first.best, second.best), max(first.second, second.second))};
}

template <int kGroups>
__device__ __forceinline__ void write_keys(const FusedWork& work, int64_t set, int64_t first_slot,
                                           const SetSums<kGroups>& sums) {
  const Search<float>& search = work.search;
  RowTerms terms[kLaneRows];
  int64_t groups[kLaneRows];
#pragma unroll
  for (int r = 0; r < kLaneRows; ++r) {
    const int64_t row = set * kFusedSetRows + lane_id() / 4 + 8 * r;
    terms[r] = FusedBounds(work).of_row(sum_lanes<4>(sums.squares[r]),
                                        sum_lanes<4>(sums.centre_products[r]),
                                        sum_lanes<4>(int{sums.any_bits[r] != 0}) == 0);
    const bool takes_part = row < search.corpus.rows && search.corpus_labels.takes_part(row);
    if (!takes_part) terms[r] = {0, 0, -kInfinity<float>};
    groups[r] = takes_part ? search.corpus_labels.corpus_group(row) : 0;
  }
#pragma unroll
  for (int i = 0; i < 2 * kGroups; ++i) {
    const int64_t slot = first_slot + i / 2 * kFusedGroupQueries + lane_id() % 4 * 2 + i % 2;
    const float margin = __ldg(&work.queries[slot].margin);
    const int64_t group = __ldg(&work.queries[slot].group);
    SetKeys keys = {};
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const float product = sums.products[r / 2][i / 2][r % 2 * 2 + i % 2];
      float score = fmaf(product, terms[r].factor, fmaf(margin, terms[r].weight, terms[r].bias));
      if (terms[r].factor == 0) score = terms[r].bias;
      if (!search.groups_allow(group, groups[r])) score = -kInfinity<float>;
      keys = merged(keys, {key_above(score) + lane_id() / 4 + 8 * r, 0});
    }
#pragma unroll
    for (int gap = 4; gap < kWarp; gap *= 2) {
      keys = merged(keys, {__shfl_xor_sync(kAllLanes, keys.best, gap),
                           __shfl_xor_sync(kAllLanes, keys.second, gap)});
    }
    if (lane_id() < 4 && slot < search.query.rows) work.keys[slot * work.sets + set] = keys;
  }
}

#endif

template <int kValueBytes, int kGroups>
__global__ void __launch_bounds__(kHasMma ? kThreads : kWarp, kGroups == 1   ? 4
                                                              : kGroups == 4 ? 3
                                                                             : 2)
    fused_scan(const __grid_constant__ FusedWork work) {
#if __CUDA_ARCH__ >= 800
  // Blocks that run together share their rows in the cache.
  const int shares = work.slots / work.warp_queries;
  const int64_t first_slot = int64_t{blockIdx.x % shares} * work.warp_queries;
  const int64_t set = int64_t{blockIdx.x / shares} * (kThreads / kWarp) + threadIdx.x / kWarp;
  SetSums<kGroups> sums;
  const Stored stored = work.search.corpus.stored;
  const bool is_cosine = work.search.metric == Metric::Cosine;
  if (kValueBytes < 4 && (stored == Stored::BFloat16 || stored == Stored::UInt8)) {
    is_cosine ? sum_set<kValueBytes, true, true>(work, set, first_slot, sums)
              : sum_set<kValueBytes, true, false>(work, set, first_slot, sums);
  } else {
    is_cosine ? sum_set<kValueBytes, false, true>(work, set, first_slot, sums)
              : sum_set<kValueBytes, false, false>(work, set, first_slot, sums);
  }
  if (set < work.sets) write_keys(work, set, first_slot, sums);
#else
  __trap();
#endif
}

template <int kValueBytes, int kGroups>
void launch(const FusedWork& work, Device device) {
  constexpr int kBytes = kStagedBytes<kValueBytes, kGroups>;
  const int64_t blocks = ceil_div(work.sets, kThreads / kWarp) * (work.slots / work.warp_queries);
  SharedMemoryKernel<fused_scan<kValueBytes, kGroups>, kBytes>::launch(blocks, kThreads, kBytes,
                                                                       device, work);
}

template <int kValueBytes>
auto launcher_for(int warp_queries) {
  if (warp_queries <= 32)
    return warp_queries == 8 ? launch<kValueBytes, 1> : launch<kValueBytes, 4>;
  return warp_queries == 64 ? launch<kValueBytes, 8> : launch<kValueBytes, 16>;
}

}  // namespace

void launch_fused_scan(const FusedWork& work, Device device) {
  const int bytes = work.search.corpus.value_bytes;
  const auto choose = bytes == 4 ? launcher_for<4> : bytes == 2 ? launcher_for<2> : launcher_for<1>;
  choose(work.warp_queries)(work, device);
}

}  // namespace torch_knn::cuda
