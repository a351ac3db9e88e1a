#pragma once

#include "kernels/cuda/exact/filter/fp16_packer.cuh"
#include "kernels/cuda/exact/filter/integer_bounds.cuh"

namespace torch_knn::cuda {

__device__ inline Biases excluded_biases() {
  return {__int_as_float(IntegerScores::kExcluded), __int_as_float(IntegerScores::kExcluded)};
}

template <int kRowLanes>
class Int8Packer {
 public:
  static constexpr int kLanes = kRowLanes;

  template <class T>
  __device__ __forceinline__ static Biases corpus_row(const Search<T>& search, int steps,
                                                      const RowToPack<T>& row, uint4* cells) {
    const float scale = row.params.scale;
    Summary summary = pack<true>(row, scale, cells, steps);
    // Under cosine a zero row is a unit vector along an axis of its own.
    if (row.source.row.inverse_norm == 0) summary.packed_square += double{scale} * scale;
    if (search.metric == Metric::InnerProduct && !(summary.square < kMaxCorpusSquare)) {
      summary.error = kInfinity<float>;
    }
    if (!row.source.row.data || !summary.finite) return excluded_biases();
    return Int8Bounds(search, row.params).biases(summary, row.index);
  }

  template <class T>
  __device__ __forceinline__ static QueryState query(const Search<T>& search, int steps,
                                                     const RowToPack<T>& row, uint4* cells,
                                                     Slot& slot) {
    const Int8Bounds bounds(search, row.params);
    const bool is_product = search.metric == Metric::InnerProduct;
    // Under the inner product, each query fills the range.
    const float largest = is_product ? largest_value(row.source, steps) : 0;
    const float scale = is_product ? kInt8Range / largest : row.params.scale;
    const Summary summary =
        is_product ? pack<false>(row, scale, cells, steps) : pack<true>(row, scale, cells, steps);
    slot.self_term = is_product ? summary.centre_product : summary.packed_square;
    slot.scale = is_product ? double{scale} * row.params.scale : scale;
    bounds.set_drifts(slot, summary);
    slot.is_on_lattice = summary.is_on_lattice;
    const bool packable = is_product ? largest > 1 / kQueryNormRange && largest < kQueryNormRange &&
                                           summary.error <= bounds.most_query_error()
                                     : isfinite(slot.drift) && row.source.row.inverse_norm != 0;
    if (!summary.finite) return QueryState::Excluded;
    return packable ? QueryState::Packed : QueryState::Unpackable;
  }

 private:
  static constexpr int kColumns = kCellBytes;

  struct Summary : Int8Summary {
    float square;
    double centre_product;
    bool finite;
  };

  template <class T>
  __device__ static float largest_value(const RowSource<T>& source, int steps) {
    float largest = 0;
    source.template for_each_cell<kLanes, kColumns>(steps * kStepCells, [&](int, const auto& cell) {
#pragma unroll
      for (int i = 0; i < kColumns; ++i)
        largest = fmaxf(largest, fabsf(static_cast<float>(cell.value(i))));
    });
    return max_lanes<kLanes>(largest);
  }

  // Packs (value * inverse_norm - centre) * scale. Without kSubtractsCentre it packs value * scale,
  // and multiplies the centre with the row.
  template <bool kSubtractsCentre, class T>
  __device__ __forceinline__ static Summary pack(const RowToPack<T>& row, float scale, uint4* cells,
                                                 int steps) {
    // Added to a small float, this rounds it, and leaves it as an integer in the low bits.
    constexpr float kRounder = 0x1.8p23F;
    const RowSource<T>& source = row.source;
    float packed_square = 0;  // A lane's share stays below 2^24, and so is exact.
    float error = 0;
    float rounding = 0;
    T square = 0;
    T poison = 0;  // Times zero, only a non-finite value leaves a trace.
    double centre_product = 0;
    uint32_t off_lattice = 0;
    __builtin_assume(source.centre != nullptr);
    source.template for_each_cell<kLanes, kColumns>(steps * kStepCells, [&](int place,
                                                                            const auto& cell) {
      uint32_t words[kColumns / 4] = {};
      float lost = 0;
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        const T given = cell.value(i);
        const T value = kSubtractsCentre ? given * source.row.inverse_norm - cell.centre(i) : given;
        const float scaled = static_cast<float>(value) * scale;
        const float clipped = fminf(fmaxf(scaled, -kInt8Range), kInt8Range);
        const float shifted = clipped + kRounder;
        const float packed = shifted - kRounder;
        words[i / 4] |= (__float_as_uint(shifted) & 0xff) << i % 4 * 8;
        packed_square = fmaf(packed, packed, packed_square);
        lost = fmaf(scaled - packed, scaled - packed, lost);

        square = fma(given, given, square);
        poison = fma(given, T(0), poison);
        if (!kSubtractsCentre)
          centre_product = fma(double{given}, double{cell.centre(i)}, centre_product);
      }
      error += lost;
      // Rounding takes at most a half from a value, so any more is clipping.
      rounding += fminf(lost, kColumns / 4.0F);
      if (row.params.lattice > 0) {
#pragma unroll
        for (int i = 0; i < kColumns; ++i) {
          // Centring may have rounded a value onto the lattice.
          const T whole = cell.value(i) * scale;
          off_lattice |= whole != rint(whole) || !(fabs(whole) < T(0x1p23)) ||
                         (whole == 0) != (cell.value(i) == 0);
        }
      }
      cells[place * kTileRows] = {words[0], words[1], words[2], words[3]};
      off_lattice |=
          (words[0] | words[1] | words[2] | words[3]) & (row.params.lattice - 1) * 0x01010101U;
    });
    Summary summary;
    summary.packed_square = sum_lanes<kLanes>(static_cast<int>(packed_square));
    summary.is_on_lattice =
        sum_lanes<kLanes>(int{off_lattice != 0 || error != 0}) == 0 && row.params.lattice > 0;

    const auto with_margins = [&](float length) {  // For the float steps.
      const float norm = sqrtf(static_cast<float>(summary.packed_square));
      return summary.is_on_lattice ? 0 : length * (1 + 0x1p-10F) + norm * 0x1p-21F + 0x1p-20F;
    };
    summary.error = with_margins(sqrtf(sum_lanes<kLanes>(error)));
    summary.rounding = with_margins(sqrtf(fminf(sum_lanes<kLanes>(rounding), source.width / 4.0F)));
    summary.square = static_cast<float>(sum_lanes<kLanes>(square));
    summary.uncentred_norm = sqrtf(summary.square) * scale;
    summary.centre_product = kSubtractsCentre ? 0 : sum_lanes<kLanes>(centre_product);
    summary.finite = sum_lanes<kLanes>(poison) == 0;
    return summary;
  }
};

// The rows are words of bits already, in whole cells.
struct BitPacker {
  static constexpr int kLanes = 4;

  __device__ static Biases corpus_row(const Search<float>& search, int steps,
                                      const RowToPack<float>& row, uint4* cells) {
    const float ones = copy(row.source, cells, steps);
    if (search.metric == Metric::Jaccard) {
      const float bias = row.source.row.data ? ones : -kInfinity<float>;
      return {bias, bias};
    }
    if (!row.source.row.data) return excluded_biases();
    return Int8Bounds(search, row.params).biases({square_of(ones), 0, 0, 0, true}, row.index);
  }

  __device__ static QueryState query(const Search<float>& search, int steps,
                                     const RowToPack<float>& row, uint4* cells, Slot& slot) {
    const float ones = copy(row.source, cells, steps);
    const bool is_jaccard = search.metric == Metric::Jaccard;
    slot.self_term = is_jaccard ? ones : square_of(ones);
    slot.scale = row.params.scale;
    slot.is_on_lattice = true;
    return is_jaccard && ones == 0 ? QueryState::Unpackable : QueryState::Packed;
  }

 private:
  __device__ static double square_of(float ones) {
    return double{ones} * HammingScores::kLattice * HammingScores::kLattice;
  }

  __device__ static float copy(const RowSource<float>& source, uint4* cells, int steps) {
    const int given_cells = source.row.data ? source.width / kVecSize : 0;
    for (int cell = threadIdx.x % kLanes; cell < steps * kStepCells; cell += kLanes) {
      cells[cell * kTileRows] =
          cell < given_cells ? static_cast<const uint4*>(source.row.data)[cell] : uint4{};
    }
    return source.row.ones();
  }
};

}  // namespace torch_knn::cuda
