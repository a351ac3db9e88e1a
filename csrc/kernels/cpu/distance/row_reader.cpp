#include "kernels/cpu/distance/row_reader.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace torch_knn::cpu {
namespace {

#if defined(__x86_64__)

// Returns how many columns it has done.
template <class Value>
TORCH_KNN_AVX2 int64_t widen_by_eights(const Value* stored, int64_t width, float* values) {
  int64_t column = 0;
  for (; sizeof(Value) < sizeof(float) && column + 8 <= width; column += 8) {
    const auto* source = reinterpret_cast<const __m128i*>(stored + column);
    const __m128i bits = sizeof(Value) == 1 ? _mm_loadl_epi64(source) : _mm_loadu_si128(source);
    __m256 wide;
    if constexpr (std::is_same_v<Value, Float16>) {
      wide = _mm256_cvtph_ps(bits);
    } else if constexpr (std::is_same_v<Value, BFloat16>) {
      wide = _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
    } else {
      static_assert(std::is_arithmetic_v<Value>);
      wide = _mm256_cvtepi32_ps(std::is_signed_v<Value> ? _mm256_cvtepi8_epi32(bits)
                                                        : _mm256_cvtepu8_epi32(bits));
    }
    _mm256_storeu_ps(values + column, wide);
  }
  return column;
}

#endif

}  // namespace

void widen(TypedRow<float> row, int64_t width, [[maybe_unused]] InstructionSet instructions,
           float* values) {
  row.visit([&](const auto* stored) {
    int64_t column = 0;
#if defined(__x86_64__)
    if (instructions != InstructionSet::Baseline) column = widen_by_eights(stored, width, values);
#endif
    for (; column < width; ++column) values[column] = static_cast<float>(stored[column]);
  });
}

}  // namespace torch_knn::cpu
