#pragma once

// Loops are written once over compiler vector types, and inlined into one entry point for each
// instruction set. The choice is made at run time.

#include <cstdint>
#include <cstring>

#define TORCH_KNN_INLINE inline __attribute__((always_inline))
#if defined(__x86_64__)
#define TORCH_KNN_AVX2 __attribute__((target("avx2,fma,f16c")))
#define TORCH_KNN_AVX512 __attribute__((target("avx2,fma,f16c,avx512f,avx512dq,avx512vl")))
#else
#define TORCH_KNN_AVX2
#define TORCH_KNN_AVX512
#endif

namespace torch_knn::cpu {

enum class InstructionSet : uint8_t { Baseline, Avx2, Avx512 };

template <auto kLoop, class... Arguments>
TORCH_KNN_AVX2 auto run_avx2(Arguments&&... arguments) {
  return kLoop(arguments...);
}

// Runs a TORCH_KNN_INLINE function, with AVX2 unless the CPU lacks that.
template <auto kLoop, class... Arguments>
auto run_with(InstructionSet instructions, Arguments&&... arguments) {
  return instructions == InstructionSet::Baseline ? kLoop(arguments...)
                                                  : run_avx2<kLoop>(arguments...);
}

template <class T, int kBytes>
struct Lanes {
  using Vector __attribute__((vector_size(kBytes))) = T;
  static constexpr int64_t kCount = kBytes / sizeof(T);
};

template <class Vector, class T>
TORCH_KNN_INLINE void load(Vector& vector, const T* source) {
  std::memcpy(&vector, source, sizeof(Vector));
}

template <class Vector, class T>
TORCH_KNN_INLINE void store(T* destination, const Vector& vector) {
  std::memcpy(destination, &vector, sizeof(Vector));
}

// Asks for the start of a row that will soon be read; the hardware follows on from there.
TORCH_KNN_INLINE void prefetch_row(const float* values, int64_t width) {
  constexpr int64_t kLineValues = 16;
  for (int64_t column = 0; column < width && column < 8 * kLineValues; column += kLineValues) {
    __builtin_prefetch(values + column, 0, 2);
  }
}

}  // namespace torch_knn::cpu
