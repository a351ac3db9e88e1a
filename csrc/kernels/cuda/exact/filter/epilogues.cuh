#pragma once

// What each pass of a scan keeps of its scores.

#include "kernels/cuda/exact/filter/scan_task.cuh"
#include "kernels/cuda/tile/formats.cuh"

namespace torch_knn::cuda {

using Scores = Fp16::Fragment;

// Of a thread's query r against the row that a HitMask has at `bit`.
__device__ __forceinline__ float score_at(const Scores& scores, int r, int bit) {
  return scores[bit / 2 * 4 + r * 2 + bit % 2];
}

// Takes in the scores of a thread's two queries, tile after tile.
template <Pass kPass, bool kGroups>
class ScanEpilogue {
 public:
  __device__ ScanEpilogue(const Scan& scan, const ScanTask& task, int first_query)
      : slot_(task.slot_of(first_query)) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (float& value : state_[r]) {
        value = kPass == Pass::Bound ? -kInfinity<float> : scan.chunk.thresholds[slot_ + 8 * r];
      }
    }
  }

  __device__ __forceinline__ void take(Scores& scores, const Scan& scan, const ScanTask& task,
                                       int tile) {
    if constexpr (kGroups) apply_groups(scores, scan, task.part_first_tile + tile);
    if constexpr (kPass == Pass::Bound) {
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        float& maximum = state_[i / 2 % 2][i / 4 % 4];
        maximum = fmaxf(maximum, scores[i]);
      }
    } else {
      collect(scores, scan.chunk, tile);
    }
  }

  __device__ void finish(const Scan& scan, const ScanTask& task) const {
    if constexpr (kPass == Pass::Bound) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        float* maxima = scan.chunk.maxima + int64_t{slot_ + 8 * r} * scan.chunk.maxima_per_slot;
        reinterpret_cast<float4*>(maxima + task.split * kMaximaPerSplit)[threadIdx.x % 4] = {
            state_[r][0], state_[r][1], state_[r][2], state_[r][3]};
      }
    }
  }

 private:
  __device__ __forceinline__ void apply_groups(Scores& scores, const Scan& scan, int64_t tile) {
    const int64_t own[2] = {__ldg(scan.chunk.groups + slot_), __ldg(scan.chunk.groups + slot_ + 8)};
    const auto* groups = reinterpret_cast<const longlong2*>(scan.corpus.groups + tile * kTileRows);
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      const longlong2 pair = __ldg(groups + j * 4 + threadIdx.x % 4);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const bool same = own[e / 2] == (e % 2 ? pair.y : pair.x);
        if (same != scan.same_group) scores[j * 4 + e] = -kInfinity<float>;
      }
    }
  }

  // Most tiles hold nothing for a warp, so one maximum a query decides whether to look closer.
  __device__ __forceinline__ void collect(const Scores& scores, const Chunk& chunk, int tile) {
    float best[2];
    int place[2] = {};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float chains[2] = {score_at(scores, r, 0), score_at(scores, r, 1)};
#pragma unroll
      for (int bit = 2; bit < 32; ++bit) {
        chains[bit % 2] = fmaxf(chains[bit % 2], score_at(scores, r, bit));
      }
      best[r] = fmaxf(chains[0], chains[1]);
      // Asked for early, so that the reply travels while the bits are found.
      if (best[r] >= state_[r][0]) place[r] = atomicAdd(chunk.list_sizes + slot_ + 8 * r, 1);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (!(best[r] >= state_[r][0])) continue;
      uint32_t bits = 0;
#pragma unroll
      for (int bit = 0; bit < 32; ++bit) {
        if (score_at(scores, r, bit) >= state_[r][0]) bits |= 1U << bit;
      }
      // Keeps the compiler from waiting for the reply first.
      asm volatile("" : "+r"(bits), "+r"(place[r]));
      if (place[r] < chunk.list_capacity) {
        const int64_t entry = int64_t{slot_ + 8 * r} * chunk.list_capacity + place[r];
        chunk.hit_masks[entry] = {tile * kHitMasksPerTile + threadIdx.x % 4, bits};
        chunk.hit_scores[entry] = best[r];
      }
    }
    __syncwarp();
  }

  int slot_;
  float state_[2][kPass == Pass::Bound ? 4 : 1];  // Maxima so far, or the threshold.
};

template <>
class ScanEpilogue<Pass::Best, false> {
 public:
  __device__ ScanEpilogue(const Scan&, const ScanTask& task, int first_query)
      : slot_(task.slot_of(first_query)) {}

  __device__ __forceinline__ void take(Scores& scores, const Scan&, const ScanTask&, int tile) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float best = best_[r];
#pragma unroll
      for (int bit = 0; bit < 32; ++bit) best = fmaxf(best, score_at(scores, r, bit));
      if (!(best > best_[r])) continue;
      uint32_t found = 0;
#pragma unroll
      for (int bit = 1; bit < 32; ++bit) found = score_at(scores, r, bit) == best ? bit : found;
      best_[r] = best;
      positions_[r] = HitMask{tile * kHitMasksPerTile + threadIdx.x % 4, 0}.position(found);
    }
    __syncwarp();
  }

  __device__ void finish(const Scan& scan, const ScanTask&) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float best = max_lanes<4>(best_[r]);
      const uint32_t position = reduce_lanes<4>(best_[r] == best ? positions_[r] : UINT32_MAX,
                                                [](uint32_t a, uint32_t b) { return min(a, b); });
      if (threadIdx.x % 4 != 0) continue;
      scan.chunk.best_scores[slot_ + 8 * r] = best;
      scan.chunk.best_positions[slot_ + 8 * r] = position;
    }
  }

 private:
  int slot_;
  float best_[2] = {-kInfinity<float>, -kInfinity<float>};
  uint32_t positions_[2] = {};
};

template <>
class ScanEpilogue<Pass::Extent, false> {
 public:
  __device__ ScanEpilogue(const Scan&, const ScanTask& task, int first_query)
      : slot_(task.slot_of(first_query)) {}

  __device__ __forceinline__ void take(Scores& scores, const Scan& scan, const ScanTask&,
                                       int tile) {
    const ExtentTable& table = scan.table;
    const auto place_of = [&](int r) {
      return min(slot_ + 8 * r, table.slots - 1) * table.slot_stride + tile * table.tile_stride;
    };
    const float gaps[2] = {__ldg(table.gaps + place_of(0)), __ldg(table.gaps + place_of(1))};
    const auto* reaches =
        reinterpret_cast<const float2*>(table.reaches + int64_t{tile} * kTileRows);
    float best[2] = {-kInfinity<float>, -kInfinity<float>};
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      const float2 reach = __ldg(reaches + j * 4 + threadIdx.x % 4);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        best[e / 2] =
            fmaxf(best[e / 2], fmaf(e % 2 ? reach.y : reach.x, gaps[e / 2], scores[j * 4 + e]));
      }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float extent = max_lanes<4>(best[r]);
      if (threadIdx.x % 4 == 0 && slot_ + 8 * r < table.slots) table.extents[place_of(r)] = extent;
    }
    __syncwarp();
  }

  __device__ void finish(const Scan&, const ScanTask&) const {}

 private:
  int slot_;
};

}  // namespace torch_knn::cuda
