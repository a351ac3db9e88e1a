#pragma once

// A format says how values are packed, and how a warp multiplies a staged slice of them. A Fragment
// is a thread's share of the sums that one epilogue takes.

#include <cuda_fp16.h>

#include "kernels/cuda/core/ptx.cuh"
#include "kernels/cuda/core/warp.cuh"
#include "kernels/cuda/tile/layout.h"

namespace torch_knn::cuda {

// What the formats of a scan share. A fragment is 16 queries against a corpus tile, on both back
// ends.
template <class Sum, auto kMma, auto kWgmma>
struct ScanFormat {
  // Entry 4 j + 2 r + c is query lane / 4 + 8 r against corpus row 8 j + 2 (lane % 4) + c.
  using Fragment = Sum[64];

  static constexpr MmaStages kStages = kScanStages;
  static constexpr bool kHasWholeSlices = false;
  // Fewer warps with more queries each would read less shared memory. But a warp spends most of its
  // time outside the products, and two of them cannot keep a tensor core busy.
  static constexpr int kMmaWarps = 16;
  static constexpr int kMmaBlocks = 1;  // On one multiprocessor.

  __device__ static constexpr MmaStages stages(int steps) { return scan_stages(steps); }

  __device__ static int first_query(int warp) { return warp * 16; }

  __device__ __forceinline__ static void mma(Fragment& sums, uint32_t queries, int query_bytes,
                                             uint32_t rows, int steps) {
    const int lane = lane_id();
    const int first = first_query(threadIdx.x / kWarp);
    queries += first / kTileRows * query_bytes +
               (first % kTileRows + lane / 16 * kTileRows + lane % 16) * kCellBytes;
    rows += (lane / 8 % 2 * kTileRows + lane / 16 * 8 + lane % 8) * kCellBytes;
#pragma unroll 1
    for (int offset = 0; offset < steps * kStepBytes; offset += kStepBytes) {
      uint32_t a[4];
      ptx::ldmatrix_x4(a, queries + offset);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        uint32_t b[4];
        ptx::ldmatrix_x4(b, rows + offset + j * 16 * kCellBytes);
        kMma(sums + j * 8, a, b[0], b[1]);
        kMma(sums + j * 8 + 4, a, b[2], b[3]);
      }
    }
  }

  __device__ __forceinline__ static void wgmma(Fragment& sums, uint64_t a, uint64_t b,
                                               int accumulate) {
    kWgmma(sums, a, b, accumulate);
  }
};

struct Fp16 : ScanFormat<float, ptx::mma_m16n8k16_f16, ptx::wgmma_m64n128k16_f16> {
  // Leaves the values as they were rounded.
  __device__ __forceinline__ static void store(uint4* cells, int cell,
                                               float (&values)[kCellColumns]) {
    alignas(16) __half halves[kCellColumns];
#pragma unroll
    for (int i = 0; i < kCellColumns; ++i) {
      halves[i] = __float2half_rn(values[i]);
      values[i] = __half2float(halves[i]);
    }
    cells[cell * kTileRows] = *reinterpret_cast<const uint4*>(halves);
  }
};

struct Int8 : ScanFormat<int, ptx::mma_m16n8k32_s8, ptx::wgmma_m64n128k32_s8> {};

// A sum counts the bits that both rows have.
struct PackedBits : ScanFormat<int, ptx::mma_m16n8k256_b1, ptx::wgmma_m64n128k256_b1> {};

// Each value is the sum of two fp16 halves. A slice holds the high halves of 32 columns, and then
// their low halves. A fragment is 64 queries against 32 corpus rows, on mma.sync alone.
struct SplitFp16 {
  using Fragment = float[4][4][4];  // [16 queries][8 rows][entry of the instruction]

  static constexpr MmaStages kStages = kSplitFp16Stages;
  static constexpr bool kHasWholeSlices = true;
  static constexpr int kMmaWarps = 8;
  static constexpr int kMmaBlocks = 2;
  static constexpr int kHalfCells = 4;

  __device__ static constexpr MmaStages stages(int /*steps*/) {
    constexpr MmaStages kOwn = kStages;
    return kOwn;
  }

  // Leaves the low halves in `values`.
  __device__ __forceinline__ static void store(uint4* cells, int cell,
                                               float (&values)[kCellColumns]) {
    const int place = cell + cell / kHalfCells * kHalfCells;
    float high[kCellColumns];
#pragma unroll
    for (int i = 0; i < kCellColumns; ++i) high[i] = values[i];
    Fp16::store(cells, place, high);
#pragma unroll
    for (int i = 0; i < kCellColumns; ++i) values[i] -= high[i];
    Fp16::store(cells, place + kHalfCells, values);
  }

  __device__ static int first_query(int warp) { return warp / 4 * 64; }
  __device__ static int first_row(int warp) { return warp % 4 * 32; }

  // Tensor cores truncate as they add, so each slice starts from zero and is added here. The two
  // mixed products are kept apart, so that swapping a pair's rows gives the same bits.
  __device__ __forceinline__ static void mma(Fragment& sums, uint32_t queries, int /*query_bytes*/,
                                             uint32_t rows, int /*steps*/) {
    constexpr int kHalfBytes = kSplitFp16Stages.slice_bytes / 2;
    queries += first_query(threadIdx.x / kWarp) * kCellBytes;
    rows += first_row(threadIdx.x / kWarp) * kCellBytes;
    const int lane = lane_id();
    uint32_t b[4][2][4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        ptx::ldmatrix_x4(b[j][half], rows + half * kHalfBytes +
                                         (lane / 8 * kTileRows + j * 8 + lane % 8) * kCellBytes);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t a[2][2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int step = 0; step < 2; ++step) {
          ptx::ldmatrix_x4(
              a[half][step],
              queries + half * kHalfBytes +
                  ((2 * step + lane / 16) * kTileRows + i * 16 + lane % 16) * kCellBytes);
        }
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const auto add_product = [&](float* sum, int own_half, int other_half) {
          const uint32_t (&other)[4] = b[j][other_half];
          ptx::mma_m16n8k16_f16(sum, a[own_half][0], other[0], other[1]);
          ptx::mma_m16n8k16_f16(sum, a[own_half][1], other[2], other[3]);
        };
        float first[4] = {};
        float second[4] = {};
        add_product(first, 0, 1);
        add_product(second, 1, 0);
#pragma unroll
        for (int e = 0; e < 4; ++e) first[e] += second[e];
        add_product(first, 0, 0);
#pragma unroll
        for (int e = 0; e < 4; ++e) sums[i][j][e] += first[e];
      }
    }
  }
};

}  // namespace torch_knn::cuda
