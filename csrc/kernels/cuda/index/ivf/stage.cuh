#pragma once

// Puts a tile's queries into shared memory, centred on their list and as operands.

#include "kernels/cuda/index/ivf/operands.cuh"

namespace torch_knn::cuda {

// Eight lanes take a pair. Under the inner product, queries are not centred.
template <Operand kOperand>
class QueryStage {
 public:
  __device__ QueryStage(const ivf::ListSearch& search, const float* centroid, int query)
      : query_(search.query[query]),
        centroid_(centroid),
        width_(search.query.width),
        aligned_(is_aligned(search.query)),
        centres_(search.metric != Metric::InnerProduct) {}

  // Fills in all of the pair but its place and group.
  __device__ __forceinline__ void write(uint32_t* words, StagedPair& pair) const {
    float square = 0;
    float centre_product = 0;
    float largest = 0;
    for_each_vec([&](int column, Vec4<float> centred, Vec4<float> given, Vec4<float> centre) {
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) {
        square = fmaf(centred.values[i], centred.values[i], square);
        centre_product = fmaf(given.values[i], centre.values[i], centre_product);
        largest = fmaxf(largest, fabsf(centred.values[i]));
      }
      if constexpr (kOperand == Operand::Bf16) {
        words[place_of(column / 2)] = ptx::cvt_bf16x2(centred.values[0], centred.values[1]);
        words[place_of(column / 2 + 1)] = ptx::cvt_bf16x2(centred.values[2], centred.values[3]);
      }
    });
    pair.square = sum_lanes<kLanes>(square);
    pair.centre_product = sum_lanes<kLanes>(centre_product);
    pair.step = 1;
    pair.rounding = 0;
    if constexpr (kOperand != Operand::Bf16) {
      const float top = kOperand == Operand::Int8 ? 127 : 0x1p14F;
      pair.step = fmaxf(max_lanes<kLanes>(largest) / top, 0x1p-126F);
      pair.rounding = write_levels(words, 1 / pair.step);
    }
  }

 private:
  static constexpr int kLanes = 8;
  static constexpr int kSliceColumns = kOperand == Operand::Int8 ? 64 : 32;
  static constexpr int kStride = kLanes * kVecSize;

  // ldmatrix gives lane t the t-th word of each 16 bytes, and a row's lane t has the t-th 16 bytes.
  __device__ static int place_of(int word) { return word / 16 * 16 + word % 4 * 4 + word % 16 / 4; }

  // Up to the end of the last slice, with zeros past the width.
  template <class Visit>
  __device__ __forceinline__ void for_each_vec(Visit visit) const {
    const auto take = [&](int column, Vec4<float> given, Vec4<float> centre) {
      Vec4<float> centred;
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) {
        centred.values[i] =
            fmaf(given.values[i], query_.inverse_norm, centres_ ? -centre.values[i] : 0);
      }
      visit(column, centred, given, centre);
    };
    const int own = threadIdx.x % kLanes * kVecSize;
    int first = 0;
    const auto take_whole = [&]<int kLoads>() {
      for (; aligned_ && first + kLoads * kStride <= width_; first += kLoads * kStride) {
        Vec4<float> given[kLoads];
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          given[i] = load_vec4(query_, first + i * kStride + own, width_, true);
        }
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          const int column = first + i * kStride + own;
          take(column, given[i], load_vec4(centroid_, column, width_, true));
        }
      }
    };
    take_whole.template operator()<12>();
    take_whole.template operator()<4>();
    for (; first < round_up(width_, kSliceColumns); first += kStride) {
      take(first + own, load_or_zero(query_, first + own, width_, aligned_),
           load_or_zero(centroid_, first + own, width_, aligned_));
    }
  }

  // Returns the norm of what rounding to whole levels has lost. fp16 loses a fixed share instead.
  __device__ __forceinline__ float write_levels(uint32_t* words, float inverse_step) const {
    // Adding this leaves a whole number in the low bits.
    constexpr float kRounder = 0x1.8p23F;
    float lost = 0;
    for_each_vec([&](int column, Vec4<float> centred, Vec4<float>, Vec4<float>) {
      float (&levels)[kVecSize] = centred.values;
#pragma unroll
      for (float& level : levels) level *= inverse_step;
      if constexpr (kOperand == Operand::Fp16) {
        words[place_of(column / 2)] = ptx::cvt_f16x2(levels[0], levels[1]);
        words[place_of(column / 2 + 1)] = ptx::cvt_f16x2(levels[2], levels[3]);
      } else {
        uint32_t bytes = 0;
#pragma unroll
        for (int i = 0; i < kVecSize; ++i) {
          const float rounded = levels[i] + kRounder;
          const float error = levels[i] - (rounded - kRounder);
          lost = fmaf(error, error, lost);
          bytes = __byte_perm(bytes, __float_as_uint(rounded), 0x4321);
        }
        words[place_of(column / 4)] = bytes;
      }
    });
    return kOperand == Operand::Int8 ? sqrtf(sum_lanes<kLanes>(lost)) : 0;
  }

  Row<float> query_;
  const float* centroid_;
  int width_;
  bool aligned_;
  bool centres_;
};

// The whole block calls this. Pair i gets `pair_words` words from the i-th on.
template <Operand kOperand>
__device__ __forceinline__ void stage_queries(const ivf::ListSearch& search, const ListScan& scan,
                                              PairTile tile, uint32_t* words, int pair_words,
                                              StagedPair* pairs) {
  const auto number_at = [&](int place) {
    return scan.grouped[tile.first + min(place, tile.size - 1)];
  };
  const int teams = blockDim.x / 8;
  const int n_probe = search.n_probe;
  int next = number_at(threadIdx.x / 8);
  // Spare teams of a warp repeat the last pair, in a place of their own.
  for (int place = threadIdx.x / 8; place < round_up(tile.size, 4); place += teams) {
    const int query = next / n_probe;
    StagedPair pair = {.scores = scan.first_scored(query, n_probe) + next % n_probe};
    next = number_at(place + teams);
    pair.group = search.query_labels.query_group(query);
    QueryStage<kOperand>(search, search.store.centroid(tile.list), query)
        .write(words + place * pair_words, pair);
    if (threadIdx.x % 8 == 0) pairs[place] = pair;
  }
}

}  // namespace torch_knn::cuda
