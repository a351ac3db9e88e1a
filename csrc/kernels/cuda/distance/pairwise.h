#pragma once

// All distances between two sets of rows, and their gradients. Pairs here have no indices.
// docs/methods/distance.md has the method.

#include "kernels/common/problem.h"
#include "kernels/cuda/tile/layout.h"

namespace torch_knn::cuda {

// Square tiles of every item's distances, in one numbering.
struct PairwiseTiles {
  int64_t down;
  int64_t across;
  int64_t count;

  struct Place {
    int64_t item;
    int64_t down;
    int64_t across;
  };

  template <class T>
  TORCH_KNN_PORTABLE explicit PairwiseTiles(const Pairs<T>& pairs)
      : down(ceil_div(pairs.items.output.max_size, kTileRows)),
        across(ceil_div(pairs.k, kTileRows)),
        count(pairs.items.output.count * down * across) {}

  // Tiles that run together lie in a band, whose rows stay in the cache.
  TORCH_KNN_PORTABLE Place operator[](int64_t tile) const {
    constexpr int64_t kBand = 16;
    const int64_t within = tile % (down * across);
    const int64_t first = within / (kBand * across) * kBand;
    const int64_t height = down - first < kBand ? down - first : kBand;
    const int64_t in_band = within - first * across;
    return {tile / (down * across), first + in_band % height, in_band / height};
  }
};

// By differences, for any metric. With `chosen`, only the tiles whose flags are set.
template <class T>
void launch_pairwise_differences(const Pairs<T>& pairs, const bool* chosen, T* distances,
                                 Device device);

// By tensor cores, on rows that are split into two fp16 halves.

inline constexpr int kSliceColumns = 32;
inline constexpr int kSplitStaticBytes = 3 << 10;  // Of shared memory, beside the stages.
// Past this width, the error of adding up slices leaves too many pairs to redo.
inline constexpr int64_t kMaxSplitWidth = 4096;

struct SplitRow {
  float square;  // Of the centred row; NaN if its pairs must be redone.
  float unit;    // What 1 in its halves stands for.
};

// One input, with each of its parts padded to whole tiles.
struct SplitRows {
  TypedRows<float> source;
  int64_t part_size;
  int64_t parts;
  char* tiles;
  SplitRow* rows;

  TORCH_KNN_PORTABLE int64_t tiles_per_part() const { return ceil_div(part_size, kTileRows); }
  TORCH_KNN_PORTABLE int slices() const {
    return static_cast<int>(ceil_div(source.width, kSliceColumns));
  }
  TORCH_KNN_PORTABLE int steps() const { return slices() * kSplitFp16Stages.slice_steps; }
};

// Part i takes centre i % centre_count; none if that is 0. Each is padded to whole slices.
void launch_split_rows(const SplitRows& rows, const float* centres, int64_t centre_count,
                       Device device);

// Sets each tile's flag in `failed`, where too many of its pairs cancel for it to redo them.
void launch_split_products(const Pairs<float>& pairs, const SplitRows& queries,
                           const SplitRows& rows, bool* failed, float* distances, Device device);

// The gradient of one side. Its sum over the other side's rows is cut into splits.
template <class T>
struct PairwiseGradient {
  PairGradients<T> work;
  Side side;
  int64_t parts;
  const int64_t* items_by_part;  // [parts][items / parts]; null where parts are items.
  int64_t splits;
  T* gradients;  // [splits][rows][width]
};

// The thread blocks that one split takes.
int64_t gradient_blocks(int64_t parts, int64_t part_size, int64_t width);

template <class T>
void launch_pairwise_gradient(const PairwiseGradient<T>& gradient, Device device);

}  // namespace torch_knn::cuda
