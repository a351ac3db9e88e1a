#pragma once

// What each pass of a scan keeps of its scores. An epilogue takes in those of a thread's two
// queries, tile after tile.

#include "kernels/cuda/exact/filter/scan_task.cuh"
#include "kernels/cuda/exact/filter/scores.cuh"

namespace torch_knn::cuda {

// Of a thread's query r against the row that a HitMask has at `bit`.
template <class Score>
__device__ __forceinline__ Score score_at(const Score (&scores)[64], int r, int bit) {
  return scores[bit / 2 * 4 + r * 2 + bit % 2];
}

template <class Scores>
__device__ __forceinline__ void apply_groups(typename Scores::Format::Fragment& scores,
                                             const Scan& scan, int slot, int64_t tile) {
  const int64_t own[2] = {scan.chunk.groups[slot], scan.chunk.groups[slot + 8]};
  const auto* groups = reinterpret_cast<const longlong2*>(scan.corpus.groups + tile * kTileRows);
#pragma unroll
  for (int j = 0; j < 16; ++j) {
    const longlong2 pair = groups[j * 4 + threadIdx.x % 4];
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const bool same = own[e / 2] == (e % 2 ? pair.y : pair.x);
      if (same != scan.same_group) scores[j * 4 + e] = Scores::kExcluded;
    }
  }
}

// The target must not be NaN.
__device__ inline void raise_atomically(float* target, float value) {
  if (__float_as_int(value) >= 0) {
    atomicMax(reinterpret_cast<int*>(target), __float_as_int(value));
  } else {
    atomicMin(reinterpret_cast<unsigned*>(target), __float_as_uint(value));
  }
}

template <class Scores>
class BoundEpilogue : public Scores {
 public:
  using Score = typename Scores::Score;

  __device__ BoundEpilogue(const Scan& scan, const ScanTask& task, int first_query)
      : Scores(scan.chunk, task.slot_of(first_query)), slot_(task.slot_of(first_query)) {
#pragma unroll
    for (int i = 0; i < 8; ++i) maxima_[i / 4][i % 4] = Scores::kExcluded;
  }

  __device__ __forceinline__ void take(Score (&scores)[64], const Scan& scan, const ScanTask& task,
                                       int tile) {
    if (scan.corpus.groups) apply_groups<Scores>(scores, scan, slot_, task.part_first_tile + tile);
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      Score& maximum = maxima_[i / 2 % 2][i / 4 % 4];
      maximum = Scores::higher(maximum, scores[i]);
    }
  }

  // A segment may have more splits than there are maxima for, so those share theirs.
  __device__ void finish(const Scan& scan, const ScanTask& task) const {
    const int count = scan.chunk.maxima_per_slot;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (!task.has(slot_ + 8 * r)) continue;
      float* target = scan.chunk.maxima + int64_t{slot_ + 8 * r} * count +
                      task.split * kMaximaPerSplit % count + threadIdx.x % 4 * 4;
      alignas(16) float own[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) own[i] = Scores::rounded_down(maxima_[r][i]);
      if (!scan.segments.counts) {
        *reinterpret_cast<float4*>(target) = {own[0], own[1], own[2], own[3]};
        continue;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) raise_atomically(target + i, own[i]);
    }
    __syncwarp();
  }

 private:
  int slot_;
  Score maxima_[2][4];
};

template <class Scores>
class CollectEpilogue : public Scores {
 public:
  using Score = typename Scores::Score;

  __device__ CollectEpilogue(const Scan& scan, const ScanTask& task, int first_query)
      : Scores(scan.chunk, task.slot_of(first_query)), slot_(task.slot_of(first_query)) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      thresholds_[r] = task.has(slot_ + 8 * r)
                           ? Scores::from_threshold(scan.chunk.thresholds[slot_ + 8 * r])
                           : Scores::kUnreachable;
    }
  }

  // Most tiles hold nothing for a thread, so one maximum a query decides whether to look closer.
  __device__ __forceinline__ void take(Score (&scores)[64], const Scan& scan, const ScanTask& task,
                                       int tile) {
    const int64_t packed_tile = task.part_first_tile + tile;
    if (scan.same_group) apply_groups<Scores>(scores, scan, slot_, packed_tile);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      Score chains[2] = {score_at(scores, r, 0), score_at(scores, r, 1)};
#pragma unroll
      for (int bit = 2; bit < 32; ++bit) {
        chains[bit % 2] = Scores::higher(chains[bit % 2], score_at(scores, r, bit));
      }
      const Score best = Scores::higher(chains[0], chains[1]);
      if (!(best >= thresholds_[r])) continue;
      HitMask mask = {static_cast<uint32_t>(packed_tile * kHitMasksPerTile + threadIdx.x % 4),
                      bits_reaching(scores, r)};
      if (scan.corpus.groups && !scan.same_group) drop_own_group(mask, scan, r);
      if (mask.bits == 0) continue;
      store_held(scan.chunk, r);
      held_[r] = {mask, best, atomicAdd(scan.chunk.list_sizes + slot_ + 8 * r, 1)};
    }
    __syncwarp();
  }

  __device__ void finish(const Scan& scan, const ScanTask&) {
#pragma unroll
    for (int r = 0; r < 2; ++r) store_held(scan.chunk, r);
    __syncwarp();
  }

 private:
  // A hit is stored only when the next one comes, so that nothing waits for its place.
  struct Held {
    HitMask mask;
    Score best;
    int place;
  };

  // Shifts in the sign of each difference, which takes fewer instructions than a comparison.
  __device__ __forceinline__ uint32_t bits_reaching(const Score (&scores)[64], int r) const {
    uint32_t below[4] = {};
#pragma unroll
    for (int bit = 31; bit >= 0; --bit) {
      const uint32_t difference = bits_of(score_at(scores, r, bit) - thresholds_[r]);
      below[bit / 8] = __funnelshift_l(difference, below[bit / 8], 1);
    }
    return ~(below[0] + (below[1] << 8) + (below[2] << 16) + (below[3] << 24));
  }

  __device__ __forceinline__ void drop_own_group(HitMask& mask, const Scan& scan, int r) const {
    const int64_t own = scan.chunk.groups[slot_ + 8 * r];
    for (uint32_t left = mask.bits; left != 0; left &= left - 1) {
      const int bit = __ffs(left) - 1;
      if (scan.corpus.groups[mask.position(bit)] == own) mask.bits ^= 1U << bit;
    }
  }

  __device__ __forceinline__ void store_held(const Chunk& chunk, int r) {
    if (held_[r].mask.bits == 0) return;
    if (held_[r].place >= chunk.list_capacity) {
      thresholds_[r] = Scores::kUnreachable;
      return;
    }
    const int64_t entry = int64_t{slot_ + 8 * r} * chunk.list_capacity + held_[r].place;
    chunk.hit_masks[entry] = held_[r].mask;
    chunk.hit_scores[entry] = Scores::rounded_up(held_[r].best);
  }

  int slot_;
  Score thresholds_[2];
  Held held_[2] = {};
};

class BestEpilogue : public Fp16Scores {
 public:
  __device__ BestEpilogue(const Scan& scan, const ScanTask& task, int first_query)
      : Fp16Scores(scan.chunk, 0), slot_(task.slot_of(first_query)) {}

  __device__ __forceinline__ void take(Fp16::Fragment& scores, const Scan&, const ScanTask&,
                                       int tile) {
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

class ExtentEpilogue : public Fp16Scores {
 public:
  __device__ ExtentEpilogue(const Scan& scan, const ScanTask& task, int first_query)
      : Fp16Scores(scan.chunk, 0), slot_(task.slot_of(first_query)) {}

  __device__ __forceinline__ void take(Fp16::Fragment& scores, const Scan& scan, const ScanTask&,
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

class StoreEpilogue {
 public:
  using Format = Fp16;

  __device__ StoreEpilogue(const Scan&, const ScanTask& task, int first_query)
      : slot_(task.slot_of(first_query)) {}

  __device__ void add_biases(Fp16::Fragment&, const char*) const {}

  __device__ __forceinline__ void take(Fp16::Fragment& sums, const Scan& scan, const ScanTask&,
                                       int tile) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      auto* target =
          reinterpret_cast<float2*>(scan.products.values + (slot_ + 8 * r) * scan.products.columns +
                                    int64_t{tile} * kTileRows);
#pragma unroll
      for (int j = 0; j < 16; ++j)
        target[j * 4 + threadIdx.x % 4] = {score_at(sums, r, 2 * j), score_at(sums, r, 2 * j + 1)};
    }
  }

  __device__ void finish(const Scan&, const ScanTask&) const {}

 private:
  int slot_;
};

}  // namespace torch_knn::cuda
