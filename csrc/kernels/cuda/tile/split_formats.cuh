#pragma once

// Two more ways to multiply values that are split into a high and a low half.

#include "kernels/cuda/core/instruction_sets.cuh"
#include "kernels/cuda/tile/formats.cuh"

namespace torch_knn::cuda {

// The three products of split fp16 values, as one Fp16 product of rows that are three times as
// long: [high, low, high] for a query and [low, high, high] for a corpus row. The small ones come
// first, so that tensor cores do not truncate them against a large sum.
struct JoinedFp16 {
  __device__ __forceinline__ static void store(uint4* cells, int cell, int cell_count,
                                               bool is_query, float (&values)[kCellColumns]) {
    float high[kCellColumns];
#pragma unroll
    for (int i = 0; i < kCellColumns; ++i) high[i] = values[i];
    Fp16::store(cells, 2 * cell_count + cell, high);
    Fp16::store(cells, (is_query ? 0 : cell_count) + cell, high);
#pragma unroll
    for (int i = 0; i < kCellColumns; ++i) values[i] -= high[i];
    Fp16::store(cells, (is_query ? cell_count : 0) + cell, values);
  }
};

// Two bf16 halves hold 16 bits of a value, over all of float32's range.
struct Bf16Halves {
  uint4 high;
  uint4 low;

  __device__ __forceinline__ explicit Bf16Halves(const float (&values)[kCellColumns]) {
    uint32_t halves[2][kCellColumns / 2];
#pragma unroll
    for (int i = 0; i < kCellColumns / 2; ++i) {
      const uint32_t pair = ptx::cvt_bf16x2(values[2 * i], values[2 * i + 1]);
      halves[0][i] = pair;
      halves[1][i] = ptx::cvt_bf16x2(values[2 * i] - __uint_as_float(pair << 16),
                                     values[2 * i + 1] - __uint_as_float(pair & 0xffff0000U));
    }
    high = {halves[0][0], halves[0][1], halves[0][2], halves[0][3]};
    low = {halves[1][0], halves[1][1], halves[1][2], halves[1][3]};
  }
};

// Patches of weights, or their transposes, times slices that lie as those of SplitFp16 do. The
// weights pass through registers, so the ring of mma.cuh can feed wgmma too.
template <bool kIsTransposed, bool kUsesWgmma>
struct SplitBf16 {
  struct Fragment {
    float products[64];  // As in ScanFormat.
    float weights[4];    // Entry 2 r is the sum of the weights of row lane / 4 + 8 r.
  };

  static constexpr MmaStages kStages = kSplitFp16Stages;
  static constexpr bool kHasWholeSlices = true;
  static constexpr bool kReadsByWgmma = kUsesWgmma;
  static constexpr int kMmaWarps = 8;
  static constexpr int kMmaBlocks = 2;

  __device__ static constexpr MmaStages stages(int steps) { return SplitFp16::stages(steps); }

  __device__ static int first_query(int warp) { return warp * 16; }

  __device__ __forceinline__ static void mma(Fragment& sums, uint32_t patches, int /*query_bytes*/,
                                             uint32_t rows, int /*steps*/) {
    constexpr int kHalfBytes = kSplitFp16Stages.slice_bytes / 2;
    constexpr uint32_t kOnes = 0x3f803f80;
    uint4 a[2][2];  // [half][step]
    load_weights(a, patches);
    float weights[4] = {};
#pragma unroll
    for (int i = 3; i >= 0; --i) ptx::mma_m16n8k16_bf16(weights, a[i / 2][i % 2], {kOnes, kOnes});
    sums.weights[0] += weights[0];
    sums.weights[2] += weights[2];

    if constexpr (kUsesWgmma) {
      const uint64_t b = ptx::matrix_descriptor(rows, kTileRows * kCellBytes, 8 * kCellBytes);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const uint64_t high = b + step * (kStepBytes >> 4);
        ptx::wgmma_m64n128k16_bf16(sums.products, a[0][step], high + (kHalfBytes >> 4));
        ptx::wgmma_m64n128k16_bf16(sums.products, a[1][step], high);
        ptx::wgmma_m64n128k16_bf16(sums.products, a[0][step], high);
      }
      ptx::wgmma_commit_group();
      ptx::wgmma_wait_group_0(sums.products);
    } else {
      rows += (lane_id() / 8 * kTileRows + lane_id() % 8) * kCellBytes;
#pragma unroll
      for (int j = 0; j < 16; ++j) {
        uint32_t b[2][4];
        ptx::ldmatrix_x4(b[0], rows + j * 8 * kCellBytes);
        ptx::ldmatrix_x4(b[1], rows + j * 8 * kCellBytes + kHalfBytes);
        float slice[4] = {};
        const auto add_product = [&](int own, int other) {
          ptx::mma_m16n8k16_bf16(slice, a[own][0], {b[other][0], b[other][1]});
          ptx::mma_m16n8k16_bf16(slice, a[own][1], {b[other][2], b[other][3]});
        };
        add_product(0, 1);
        add_product(1, 0);
        add_product(0, 0);
#pragma unroll
        for (int e = 0; e < 4; ++e) sums.products[4 * j + e] += slice[e];
      }
    }
  }

 private:
  __device__ __forceinline__ static void load_weights(uint4 (&a)[2][2], uint32_t patches) {
    constexpr int kCellStride = 8 * kCellBytes;
    constexpr int kOwnStride = kIsTransposed ? kCellStride : 4 * kCellStride;
    constexpr int kOtherStride = kIsTransposed ? 4 * kCellStride : kCellStride;
    const int warp = threadIdx.x / kWarp;
    const int lane = lane_id();
    patches += warp / 2 * kPatchBytes + (warp % 2 * 2 + lane / 8 % 2) * kOwnStride +
               lane / 16 * kOtherStride + lane % 8 * kCellBytes;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t address = patches + i / 2 * (kPatchBytes / 2) + i % 2 * 2 * kOtherStride;
      uint32_t own[4];
      kIsTransposed ? ptx::ldmatrix_x4_trans(own, address) : ptx::ldmatrix_x4(own, address);
      a[i / 2][i % 2] = {own[0], own[1], own[2], own[3]};
    }
  }
};

}  // namespace torch_knn::cuda
