#include "kernels/cuda/exact/filter/integer_bounds.cuh"
#include "kernels/cuda/exact/filter/quant_params.cuh"
#include "kernels/cuda/select/kth_highest.cuh"
#include "kernels/cuda/tile/pack.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = kCentreSample * kWarp;
constexpr int kRangeSample = 256;
constexpr int kTeamLanes = 8;
constexpr int kTeams = kThreads / kTeamLanes;

__device__ void clear(Counters counters) {
  for (int64_t i = thread_in_grid(); i < counters.count; i += threads_in_grid()) {
    counters.values[i] = 0;
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    choose_for_fp16(const __grid_constant__ FilterWork<T> work, Counters counters) {
  clear(counters);
  choose_quant_params(work, blockIdx.x);
}

// The highest of the values that this share of them exceeds or equals; 0 if none is finite. They
// are not negative, and each warp finds it for itself.
__device__ float upper_quantile(const float* values, int count, float share) {
  __syncthreads();
  int finite = 0;
  for (int i = lane_id(); i < count; i += kWarp) finite += isfinite(values[i]);
  const int rank = max(static_cast<int>(ceilf(share * count_lanes(finite))), 1);
  const float found = fmaxf(kth_highest(values, count, rank), 0);
  __syncthreads();
  return found;
}

// The greatest power of two of which the value is a multiple. It is infinite for 0.
__device__ float unit_of(float value) {
  const uint32_t bits = __float_as_uint(fabsf(value));
  if (bits == 0) return kInfinity<float>;
  return (bits & 0x7fffff) == 0 ? fabsf(value) : fabsf(value) - __uint_as_float(bits & (bits - 1));
}

// int8 has no exponent, so its range comes from a larger sample. It clips a few rows' largest
// values, which costs less than a coarser step for all.
template <class T>
__global__ void __launch_bounds__(kThreads)
    choose_for_int8(const __grid_constant__ FilterWork<T> work, Counters counters) {
  constexpr float kOuterShare = 1.0F / 32;

  constexpr float kMaxLatticeValue = 1 << 16;
  const auto& [search, fallback, retry, pilot, scope, corpus, chunk] = work;
  clear(counters);
  choose_quant_params(work, 0);
  const Span rows = scope.rows.span(0);
  if (rows.size == 0) return;
  __shared__ float first[kRangeSample];
  __shared__ float second[kRangeSample];
  __shared__ float third[kRangeSample];
  const auto visit_sample = [&](int i, auto visit) {
    const int64_t row = scope.row_at(rows.begin + sample_place<kRangeSample>(rows.size, i));
    const RowSource<T> source = {
        work.search.corpus[row], static_cast<const T*>(work.corpus.centres),
        static_cast<int>(work.search.corpus.width), is_aligned(work.search.corpus)};
    source.template for_each_cell<kTeamLanes>(
        work.corpus.padded_width() / kCellColumns, [&](int, const auto& cell) {
#pragma unroll
          for (int j = 0; j < kCellColumns; ++j) {
            const T value = cell.value(j) * source.row.inverse_norm;
            visit(static_cast<float>(value), static_cast<float>(value - cell.centre(j)));
          }
        });
  };

  for (int i = threadIdx.x / kTeamLanes; i < kRangeSample; i += kTeams) {
    float extent = 0;
    float largest = 0;
    float density = 0;  // One over the unit.
    visit_sample(i, [&](float value, float centred) {
      extent = fmaxf(extent, fabsf(centred));
      largest = fmaxf(largest, fabsf(value));
      density = fmaxf(density, __frcp_rn(unit_of(value)));
    });
    extent = max_lanes<kTeamLanes>(extent);
    largest = max_lanes<kTeamLanes>(largest);
    density = max_lanes<kTeamLanes>(density);
    if (threadIdx.x % kTeamLanes != 0) continue;
    first[i] = extent;
    second[i] = largest;
    third[i] = density;
  }
  // Over the outer rows. Rounding's error grows with the width, and clipping's does not.
  const float headroom = 1 + 0.15F * fminf(128.0F / search.corpus.width, 1);
  const float range = headroom * upper_quantile(first, kRangeSample, kOuterShare);
  const float widest = upper_quantile(first, kRangeSample, 0);
  const float density = upper_quantile(third, kRangeSample, 0);
  const bool has_lattice = search.metric <= Metric::SqEuclidean && widest > 0 &&
                           widest * density <= kInt8Range &&
                           upper_quantile(second, kRangeSample, 0) * density < kMaxLatticeValue;
  const int lattice = has_lattice ? 1 << ilogbf(kInt8Range / (widest * density)) : 0;
  const float wanted = has_lattice ? lattice * density : range > 0 ? kInt8Range / range : 1;
  const float scale =
      fminf(fmaxf(wanted, ldexpf(1, kMinScaleExponent)), ldexpf(1, kMaxScaleExponent));

  // These vary less, so one row for each team will do.
  const int team = threadIdx.x / kTeamLanes;
  float lost = 0;
  float square = 0;
  visit_sample(team * (kRangeSample / kTeams), [&](float /*value*/, float centred) {
    const float scaled = centred * scale;
    lost += (scaled - rintf(scaled)) * (scaled - rintf(scaled));
    square += scaled * scaled;
  });
  lost = sum_lanes<kTeamLanes>(lost);
  square = sum_lanes<kTeamLanes>(square);
  if (threadIdx.x % kTeamLanes == 0) {
    first[team] = sqrtf(lost);
    second[team] = sqrtf(square);
  }
  const float error = upper_quantile(first, kTeams, 1.0F / 32);
  const float norm = upper_quantile(second, kTeams, 1.0F / 4);
  if (threadIdx.x != 0) return;
  QuantParams& params = *corpus.quant_params;
  const bool breaks_ties = lattice > 1 && scale == wanted && error == 0;
  params = {scale, params.stride, error, norm, breaks_ties ? lattice : 0};
}

__global__ void __launch_bounds__(kThreads)
    choose_for_bits(const Scope scope, const PackedCorpus corpus, Counters counters) {
  clear(counters);
  constexpr int kLattice = HammingScores::kLattice;
  for (int64_t part = thread_in_grid(); part < scope.rows.count; part += threads_in_grid()) {
    corpus.quant_params[part] = {kLattice, golden_stride(scope.rows.span(part).size), 0,
                                 kLargest<float>, kLattice};
  }
}

}  // namespace

template <class T>
void launch_choose_quant_params(const FilterWork<T>& work, Counters counters, Device device) {
  const int64_t parts = work.scope.rows.count;
  if (work.corpus.packing == Packing::Fp16) {
    choose_for_fp16<<<parts, kThreads, 0, device.stream>>>(work, counters);
  } else if (work.corpus.packing == Packing::Int8) {
    choose_for_int8<<<1, kThreads, 0, device.stream>>>(work, counters);
  } else {
    choose_for_bits<<<blocks_for(parts, kThreads), kThreads, 0, device.stream>>>(
        work.scope, work.corpus, counters);
  }
}

TORCH_KNN_INSTANTIATE(launch_choose_quant_params);

}  // namespace torch_knn::cuda
