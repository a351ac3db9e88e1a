#pragma once

// All pairs of a block of one side's rows, its own, with one block after another of the other
// side's. docs/methods/distance.md has the method.

#include <memory_resource>

#include "kernels/cpu/distance/measure.h"

namespace torch_knn::cpu {

inline constexpr int64_t kMostBlockSide = 192;

// The rows in a block, for this width.
int64_t block_side(int64_t width);

// The distances of two blocks' pairs, and the gradient that arrives at them.
template <class T>
struct BlockUpstream {
  const T* distances;
  const T* upstream;
  int64_t stride;
  bool is_uniform;    // The first upstream value stands for all.
  bool own_is_minor;  // Whether they lie as [other][own], or as [own][other].
};

// One thread's buffers, for a metric that a product can stand in for.
template <class T>
class PairBlocks {
 public:
  PairBlocks(const Pairs<T>& pairs, Side own_side, InstructionSet instructions,
             std::pmr::memory_resource* memory);

  // The centre is null under the inner product.
  void hold(Span own, const T* centre);
  void meet(Span others);

  // As [other][own]. Two blocks give the same bits whichever of them is the own one.
  void measure(T* distances, int64_t stride);

  // `gradient` is that of the first own row.
  void add_gradient(const BlockUpstream<T>& given, T* gradient);

  Span own() const { return own_.span; }
  Span others() const { return others_.span; }

 private:
  using Values = std::pmr::vector<T>;

  // Rows of unit length under cosine. One that a product cannot serve is all zeros.
  struct Packed {
    Values values;
    Values squares;  // NaN for such a row.
    Values strips;   // The transpose, of own rows.
    bool has_values = false;
    bool has_strips = false;

    explicit Packed(std::pmr::memory_resource* memory)
        : values(memory), squares(memory), strips(memory) {}
  };

  struct Block {
    TypedRows<T> rows;
    RowReader<T> reader;
    Packed centred;
    Packed plain;
    Span span = {};
  };

  const Packed& packed(Block& block, bool is_centred, bool as_strips);

  // Returns how many pairs it left as NaN.
  int64_t measure_block(bool by_differences, T* distances, int64_t stride);

  void add_near_pair(int64_t own, int64_t other, T upstream, T distance, T* gradient);

  Metric metric_;
  int64_t width_;
  int64_t row_stride_;
  InstructionSet instructions_;
  Measure<T> measure_;
  const T* centre_ = nullptr;
  Block own_;
  Block others_;
  Values tile_;
  Values sums_;
  Values weight_sums_;
};

}  // namespace torch_knn::cpu
