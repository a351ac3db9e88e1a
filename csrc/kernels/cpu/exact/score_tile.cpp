#include "kernels/cpu/exact/score_tile.h"

namespace torch_knn::cpu {
namespace {

// Two vectors of queries against kRows corpus rows fill the vector registers.
template <class T, int kBytes, int kRows>
struct Loops {
  using Vector = typename Lanes<T, kBytes>::Vector;
  using Bits = typename Lanes<uint64_t, kBytes>::Vector;
  static constexpr int64_t kCount = Lanes<T, kBytes>::kCount;

  static ScoreTile<T> tile(decltype(ScoreTile<T>::score) entry) {
    return {2 * kCount, kRows, entry};
  }

  static TORCH_KNN_INLINE bool all_negative(const Bits& bits) {
    constexpr uint64_t kSigns = sizeof(T) == 4 ? 0x8000000080000000 : 0x8000000000000000;
    uint64_t common = kSigns;
    for (size_t lane = 0; lane < kBytes / sizeof(uint64_t); ++lane) common &= bits[lane];
    return common == kSigns;
  }

  static TORCH_KNN_INLINE uint32_t score(const T* panel, const TileThresholds<T>& thresholds,
                                         const T* values, const T* biases, int64_t width,
                                         T* scores) {
    return thresholds.reaches
               ? score_against<true>(panel, thresholds, values, biases, width, scores)
               : score_against<false>(panel, thresholds, values, biases, width, scores);
  }

  template <bool kIsMutual>
  static TORCH_KNN_INLINE uint32_t score_against(const T* panel,
                                                 const TileThresholds<T>& thresholds,
                                                 const T* values, const T* biases, int64_t width,
                                                 T* scores) {
    Vector low[kRows] = {};
    Vector high[kRows] = {};
#pragma GCC unroll 4
    for (int64_t column = 0; column < width; ++column) {
      Vector first;
      Vector second;
      load(first, panel + column * 2 * kCount);
      load(second, panel + column * 2 * kCount + kCount);
#pragma GCC unroll 12
      for (int row = 0; row < kRows; ++row) {
        const T value = values[row * width + column];
        low[row] += first * value;
        high[row] += second * value;
      }
    }

    Vector low_thresholds;
    Vector high_thresholds;
    load(low_thresholds, thresholds.of_queries);
    load(high_thresholds, thresholds.of_queries + kCount);
    Bits misses[kRows];
    Bits all_misses = ~Bits{};
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row) {
      low[row] += biases[row];
      high[row] += biases[row];
      misses[row] = reinterpret_cast<Bits>(low[row] - low_thresholds) &
                    reinterpret_cast<Bits>(high[row] - high_thresholds);
      if constexpr (kIsMutual) {
        Vector low_bases;
        Vector high_bases;
        load(low_bases, thresholds.bases);
        load(high_bases, thresholds.bases + kCount);
        misses[row] &= reinterpret_cast<Bits>(low[row] - (low_bases - thresholds.reaches[row])) &
                       reinterpret_cast<Bits>(high[row] - (high_bases - thresholds.reaches[row]));
      }
      all_misses &= misses[row];
    }
    if (all_negative(all_misses)) return 0;

    uint32_t hits = 0;
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row) {
      hits |= all_negative(misses[row]) ? 0U : 1U << static_cast<unsigned>(row);
      store(scores + 2 * kCount * row, low[row]);
      store(scores + 2 * kCount * row + kCount, high[row]);
    }
    return hits;
  }
};

template <class T>
using Baseline = Loops<T, 16, 6>;
template <class T>
using Avx2 = Loops<T, 32, 6>;
template <class T>
using Avx512 = Loops<T, 64, 12>;

template <class T, class... Arguments>
TORCH_KNN_AVX2 uint32_t score_avx2(Arguments... arguments) {
  return Avx2<T>::score(arguments...);
}

template <class T, class... Arguments>
TORCH_KNN_AVX512 uint32_t score_avx512(Arguments... arguments) {
  return Avx512<T>::score(arguments...);
}

}  // namespace

template <class T>
ScoreTile<T> score_tile_for(InstructionSet instructions) {
  if (instructions == InstructionSet::Avx512) return Avx512<T>::tile(&score_avx512<T>);
  if (instructions == InstructionSet::Avx2) return Avx2<T>::tile(&score_avx2<T>);
  return Baseline<T>::tile(&Baseline<T>::score);
}

TORCH_KNN_INSTANTIATE(score_tile_for);

}  // namespace torch_knn::cpu
