#pragma once

// Lets one definition serve the host compiler and nvcc.
#ifdef __CUDACC__
#define TORCH_KNN_PORTABLE __host__ __device__
#else
#define TORCH_KNN_PORTABLE
#endif

// Before a loop whose loads a GPU thread should have in flight together, and before a rare one
// that should take few registers.
#ifdef __CUDA_ARCH__
#define TORCH_KNN_UNROLL _Pragma("unroll 8")
#define TORCH_KNN_NO_UNROLL _Pragma("unroll 1")
#else
#define TORCH_KNN_UNROLL
#define TORCH_KNN_NO_UNROLL
#endif

// Before a short loop that a CPU should run in vectors, where the compiler would unroll it first.
#ifdef __CUDACC__
#define TORCH_KNN_SIMD
#else
#define TORCH_KNN_SIMD _Pragma("omp simd")
#endif

// Instantiates a function template for both working types.
// NOLINTBEGIN(bugprone-macro-parentheses): a template name cannot stand in them.
#define TORCH_KNN_INSTANTIATE(function)               \
  template decltype(function<float>) function<float>; \
  template decltype(function<double>) function<double>
// NOLINTEND(bugprone-macro-parentheses)

#include <cstdint>
#include <limits>
#include <type_traits>

namespace torch_knn {

template <class T>
inline constexpr T kInfinity = std::numeric_limits<T>::infinity();
template <class T>
inline constexpr T kNaN = std::numeric_limits<T>::quiet_NaN();
template <class T>
inline constexpr T kLargest = std::numeric_limits<T>::max();

TORCH_KNN_PORTABLE constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

TORCH_KNN_PORTABLE constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

// Calls visitor(constant), which selects a kernel: the first if the condition holds.
template <auto kFirst = true, auto kSecond = false, class Visitor>
void visit_either(bool is_first, Visitor&& visitor) {
  using Value = decltype(kFirst);
  is_first ? visitor(std::integral_constant<Value, kFirst>{})
           : visitor(std::integral_constant<Value, kSecond>{});
}

}  // namespace torch_knn
