#pragma once

// Walks all pairs of a dense batch in windows, and owns their memory.

#include "kernels/cuda/distance/window.h"
#include "support/cuda_context.h"

namespace torch_knn {

// What the windows are for. A side is wanted if it sums its weights, and perhaps its rows too.
struct WindowNeeds {
  enum Sums : uint8_t { None, OfWeights, OfRows };

  bool has_tiles;
  Sums query = None;
  Sums corpus = None;

  // Otherwise only the queries' near pairs are kept.
  bool has_weights() const { return query != None || corpus != None; }
};

class Windows {
 public:
  Windows(const Pairs<float>& pairs, WindowNeeds needs, cuda::Device device);

  // It has the largest sizes of any.
  const cuda::Window& first() const { return first_; }

  // Calls visit(window) for each, and before that packed(window, side) where a side's rows are new.
  void for_each(c10::function_ref<void(const cuda::Window&, Side)> packed,
                c10::function_ref<void(const cuda::Window&)> visit) const;

 private:
  Scratch scratch_;
  at::Tensor near_bits_;
  cuda::Window first_ = {};
  int64_t item_count_;
  cuda::Device device_;
};

}  // namespace torch_knn
