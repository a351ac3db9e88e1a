#pragma once

// How each packing turns a tile's sums into scores. Outside the scans, all scores are floats.

#include "kernels/cuda/exact/filter/layout.h"
#include "kernels/cuda/tile/formats.cuh"

namespace torch_knn::cuda {

// Replaces each sum of a thread's query r with score(sum, bias, r).
template <class Sum, class Score>
__device__ __forceinline__ void score_each(Sum (&sums)[64], const char* biases, Score score) {
  struct alignas(8) Two {
    Sum values[2];
  };
#pragma unroll
  for (int j = 0; j < 16; ++j) {
    const Two two = reinterpret_cast<const Two*>(biases)[j * 4 + threadIdx.x % 4];
#pragma unroll
    for (int e = 0; e < 4; ++e) sums[j * 4 + e] = score(sums[j * 4 + e], two.values[e % 2], e / 2);
  }
}

struct Fp16Scores {
  using Format = Fp16;
  using Score = float;

  static constexpr float kExcluded = -kInfinity<float>;
  static constexpr float kUnreachable = kNaN<float>;

  __device__ Fp16Scores(const Chunk& /*chunk*/, int /*slot*/) {}

  __device__ static float higher(float first, float second) { return fmaxf(first, second); }
  __device__ static float from_threshold(float threshold) {
    // A score of -0 less a threshold of +0 would have a sign.
    return threshold == 0 ? -0x1p-126F : threshold;
  }
  __device__ static float rounded_down(float score) { return score; }
  __device__ static float rounded_up(float score) { return score; }

  __device__ __forceinline__ void add_biases(Format::Fragment& sums, const char* biases) const {
    score_each(sums, biases, [](float sum, float bias, int) { return sum + bias; });
  }
};

// A sum is within 2^27, and a finite bias within 2^29. Infinite ones are 2^30.
struct IntegerScores {
  using Score = int;

  static constexpr int kMaxBias = 1 << 29;
  static constexpr int kMaxFinite = kMaxBias + kMaxBias / 2;
  static constexpr int kExcluded = -2 * kMaxBias;
  static constexpr int kUnreachable = kLargest<int>;

  __device__ static int higher(int first, int second) { return max(first, second); }

  __device__ static int from_threshold(float threshold) {
    if (isnan(threshold)) return kUnreachable;
    return __float2int_ru(fminf(fmaxf(threshold, -kMaxFinite), kMaxFinite));
  }

  __device__ static float rounded_down(int score) {
    return score < -kMaxFinite ? -kInfinity<float> : __int2float_rd(score);
  }

  __device__ static float rounded_up(int score) {
    return score > kMaxFinite ? kInfinity<float> : __int2float_ru(score);
  }
};

struct Int8Scores : IntegerScores {
  using Format = Int8;

  __device__ Int8Scores(const Chunk& /*chunk*/, int /*slot*/) {}

  __device__ __forceinline__ void add_biases(Format::Fragment& sums, const char* biases) const {
    score_each(sums, biases, [](int sum, int bias, int) { return sum + bias; });
  }
};

// The scores of int8 rows that have kLattice for each bit that is set.
struct HammingScores : IntegerScores {
  using Format = PackedBits;

  static constexpr int kLattice = 64;

  __device__ HammingScores(const Chunk& /*chunk*/, int /*slot*/) {}

  __device__ __forceinline__ void add_biases(Format::Fragment& sums, const char* biases) const {
    score_each(sums, biases,
               [](int sum, int bias, int) { return sum * kLattice * kLattice + bias; });
  }
};

// The shared bits over the bits of both rows, which grows with Jaccard's similarity. A bias is the
// row's number of bits as a float, or -inf. Floats that are not negative compare as their bits do.
struct JaccardScores : IntegerScores {
  using Format = PackedBits;

  float ones[2];

  __device__ JaccardScores(const Chunk& chunk, int slot)
      : ones{static_cast<float>(chunk.slots[slot].self_term),
             static_cast<float>(chunk.slots[slot + 8].self_term)} {}

  // -0 becomes kExcluded.
  __device__ static int score_of(float share) { return __float_as_int(share) >> 1; }
  __device__ static float share_of(int score) { return __int_as_float(score << 1); }

  __device__ __forceinline__ void add_biases(Format::Fragment& sums, const char* biases) const {
    score_each(sums, biases, [&](int sum, int bias, int r) {
      return score_of(static_cast<float>(sum) * ptx::rcp_approx(ones[r] + __int_as_float(bias)));
    });
  }
};

}  // namespace torch_knn::cuda
