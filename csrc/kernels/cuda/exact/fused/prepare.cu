#include <cuda_fp16.h>

#include "kernels/cuda/distance/measure.cuh"
#include "kernels/cuda/exact/filter/fp16_packer.cuh"
#include "kernels/cuda/exact/fused/bounds.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = 128;

// Four lanes share a row, and each loads 16 bytes of it at a time. Eight of a lane's values are its
// share of two matrix instructions.
struct LanePlace {
  int octet;
  int lane;
  int value;
};

__device__ LanePlace place_of(int column, int value_bytes) {
  const int shift = 4 - value_bytes / 2;  // A load has 2 to this power of values.
  const int own = (column >> shift >> 2 << shift) + (column & ((1 << shift) - 1));
  return {own / 8, (column >> shift) % 4, own % 8};
}

// Calls visit(column, value) for this lane's columns up to `padded`, with several loads in flight.
template <class Visit>
__device__ __forceinline__ void for_each_value(TypedRow<float> row, int width, int padded,
                                               Visit visit) {
  constexpr int kLoads = 8;
  for (int first = lane_id(); first < padded; first += kLoads * kWarp) {
    float values[kLoads];
    row.visit([&](const auto* own) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) values[i] = float(own[min(first + i * kWarp, width - 1)]);
    });
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int column = first + i * kWarp;
      if (column < padded) visit(column, column < width ? values[i] : 0);
    }
  }
}

// A warp takes a slot. The first also writes what the rows are packed with.
__global__ void __launch_bounds__(kThreads) prepare(const __grid_constant__ FusedWork work) {
  const Search<float>& search = work.search;
  const int64_t slot = warp_in_grid();
  const int width = work.padded_width();
  const bool is_cosine = search.metric == Metric::Cosine;
  const bool is_product = search.metric == Metric::InnerProduct;
  const bool is_present = slot < search.query.rows;
  const int64_t row = is_present ? slot : 0;
  TypedRows<float> queries = search.query;
  queries.inverse_norms = nullptr;
  const TypedRow<float> query = queries[row];

  double centre_square = 0;
  double centre_product = 0;
  float largest = 0;
  for_each_value(query, search.query.width, search.query.width, [&](int column, float given) {
    const double centre = work.centre[column];
    centre_square += centre * centre;
    centre_product += centre * given;
    largest = fmaxf(largest, fabsf(work.centre[column]));
  });
  const double centre_norm = sqrt(sum_lanes<kWarp>(centre_square));
  centre_product = sum_lanes<kWarp>(centre_product);
  largest = max_lanes<kWarp>(largest);
  const float inverse =
      inverse_norm<kTeamLanes>(query, search.query.width, is_aligned(search.query));

  // Under cosine, rows are not centred, so their scale must allow for the centre too. The queries
  // are centred on its unit vector.
  float scale = work.params->scale;
  if (is_cosine && largest * scale > 4) scale = ldexpf(1, max(1 - ilogbf(largest), -100));
  const float to_unit =
      centre_norm > 0x1p-100 && centre_norm < 0x1p100 ? static_cast<float>(1 / centre_norm) : 0;

  double square = 0;
  const int64_t groups = work.warp_queries / kFusedGroupQueries;
  auto* packed = reinterpret_cast<__half*>(work.packed_queries) +
                 slot / work.warp_queries * work.warp_queries * width +
                 slot % work.warp_queries * kWarp;
  for_each_value(query, search.query.width, width, [&](int column, float given) {
    const float centre = work.centre[column] * (is_cosine ? to_unit : 1);
    const float value = is_product  ? given * inverse * kQueryLength
                        : is_cosine ? (given * inverse - centre) * kQueryLength
                                    : (given - centre) * scale;
    square += double{value} * value;
    const auto [octet, lane, place] = place_of(column, search.corpus.value_bytes);
    packed[(octet * groups * kWarp + lane) * 8 + place] = __float2half_rn(value);
    if (slot == 0)
      work.packed_centre[(octet * 4 + lane) * 8 + place] = is_cosine ? centre : -centre * scale;
  });
  square = sum_lanes<kWarp>(square);
  if (lane_id() != 0) return;

  FusedQuery result = FusedBounds(work).of_query(
      sqrt(square), is_product ? double{scale} * inverse * kQueryLength : scale, centre_product,
      centre_norm * scale);
  const bool packable = square < kMaxFusedSquare && centre_norm < 0x1p60 &&
                        (is_product ? inverse > 1 / kQueryNormRange && inverse < kQueryNormRange
                                    : !is_cosine || inverse != 0);
  result.state = packable ? QueryState::Packed : QueryState::Unpackable;
  if (!search.query_labels.takes_part(row) || isnan(inverse)) result.state = QueryState::Excluded;
  result.group = search.query_labels.query_group(row);
  work.queries[slot] = result;
  if (is_cosine && is_present) const_cast<float*>(search.query.inverse_norms)[row] = inverse;
  if (slot == 0) *work.scale = scale;
}

}  // namespace

void launch_prepare_fused(const FusedWork& work, Device device) {
  prepare<<<work.slots * kWarp / kThreads, kThreads, 0, device.stream>>>(work);
}

}  // namespace torch_knn::cuda
