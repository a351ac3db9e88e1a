#pragma once

#include "kernels/cuda/exact/filter/pack.cuh"

namespace torch_knn::cuda {

// Under the inner product, rows within these norms neither overflow nor underflow the measure.
inline constexpr float kQueryNormRange = 0x1p40F;
inline constexpr float kMaxCorpusSquare = 0x1p120F;

template <int kRowLanes, class Format = Fp16>
class Fp16Packer {
 public:
  static constexpr int kLanes = kRowLanes;

  template <class T>
  __device__ __forceinline__ static Biases corpus_row(const Search<T>& search, int steps,
                                                      const RowToPack<T>& row, uint4* cells) {
    const float scale = row.params.scale;
    Summary summary = pack<true>(row.source, scale, cells, steps);
    // Under cosine a zero row is a unit vector along an axis of its own: at 1 from everything.
    if (row.source.row.inverse_norm == 0) summary.packed_square += scale * scale;

    const Biases biases =
        Fp16Bounds(search, steps).biases(summary.packed_square, summary.square * scale * scale);
    const bool packable =
        isfinite(biases.lower) && isfinite(biases.upper) &&
        (search.metric != Metric::InnerProduct || summary.square < kMaxCorpusSquare);
    if (!packable) clear(cells, steps);
    if (!row.source.row.data || !summary.finite) return {-kInfinity<float>, -kInfinity<float>};
    return packable ? biases : Biases{-kInfinity<float>, kInfinity<float>};
  }

  template <class T>
  __device__ __forceinline__ static QueryState query(const Search<T>& search, int steps,
                                                     const RowToPack<T>& row, uint4* cells,
                                                     Slot& slot) {
    const bool is_product = search.metric == Metric::InnerProduct;
    const float sign = search.largest ? -1 : 1;
    const Summary summary = is_product
                                ? pack<false>(row.source, sign * kQueryLength, cells, steps)
                                : pack<true>(row.source, sign * row.params.scale, cells, steps);
    const T inverse_norm = row.source.row.inverse_norm;
    const bool packable =
        isfinite(summary.packed_square) &&
        (is_product ? inverse_norm > 1 / kQueryNormRange && inverse_norm < kQueryNormRange
                    : inverse_norm != 0);
    if (!packable) clear(cells, steps);
    slot.self_term = is_product ? summary.centre_product : summary.packed_square;
    slot.scale = (is_product ? kQueryLength * double{inverse_norm} : 1) * row.params.scale;
    if (!summary.finite) return QueryState::Excluded;
    return packable ? QueryState::Packed : QueryState::Unpackable;
  }

 private:
  struct Summary {
    float packed_square;  // Not finite if the row left fp16's range.
    float square;
    double centre_product;
    bool finite;
  };

  // Packs (value * inverse_norm - centre) * scale. Without kSubtractsCentre, the centre is
  // multiplied with the row instead.
  template <bool kSubtractsCentre, class T>
  __device__ __forceinline__ static Summary pack(const RowSource<T>& source, float scale,
                                                 uint4* cells, int steps) {
    T square = 0;
    double centre_product = 0;
    T poison = 0;  // Times zero, only a non-finite value leaves a trace.
    __builtin_assume(source.centre != nullptr);
    const float packed_square =
        pack_row<Format, kLanes>(source, cells, steps * kStepCells, [&](T given, T centre) {
          poison = fma(given, T(0), poison);
          const T value = given * source.row.inverse_norm;
          square = fma(value, value, square);
          if (!kSubtractsCentre)
            centre_product = fma(double{given}, double{centre}, centre_product);
          return static_cast<float>(kSubtractsCentre ? value - centre : value) * scale;
        });
    return {packed_square, static_cast<float>(sum_lanes<kLanes>(square)),
            kSubtractsCentre ? 0 : sum_lanes<kLanes>(centre_product),
            sum_lanes<kLanes>(poison) == 0};
  }

  // Rows that bypass the filter must not put infinities into the products.
  __device__ static void clear(uint4* cells, int steps) {
    for (int cell = threadIdx.x % kLanes; cell < steps * kStepCells; cell += kLanes) {
      float zeros[kCellColumns] = {};
      Format::store(cells, cell, zeros);
    }
  }
};

}  // namespace torch_knn::cuda
