#pragma once

// A portable kernel is a struct of raw pointers whose operator() does one item's work, on a CPU or
// a GPU thread. Items run in any order. Those of a reduction each return a `Total`; these are added
// in an order that only their number decides, and `finish` gets the result.

#include <array>
#include <cstdint>

#include "kernels/common/portable.h"

namespace torch_knn {

// How many members of a team said yes.
struct Tally {
  int before;  // Of those with a lower rank.
  int total;
};

// Some kernels share an item among a team: a warp or a part of one on the GPU, and on the CPU this.
struct OneThread {
  static constexpr int kSize = 1;

  // Memory that the members share, not initialised.
  template <class T, int kCount>
  using Scratch = std::array<T, kCount>;

  static TORCH_KNN_PORTABLE int rank() { return 0; }
  static void sync() {}
  static auto from(int /*member*/, auto own) { return own; }
  static TORCH_KNN_PORTABLE auto sum(auto own) { return own; }
  static auto least(auto own) { return own; }
  static bool all(bool own) { return own; }
  static int sum_before(int /*own*/) { return 0; }
  static Tally tally(bool own) { return {0, own ? 1 : 0}; }
};

// A team of one GPU thread.
struct OneLane {
  static TORCH_KNN_PORTABLE int rank() { return 0; }
  static TORCH_KNN_PORTABLE Tally tally(bool own) { return {0, own ? 1 : 0}; }
};

// Runs a kernel that takes a team, with such a thread for each item.
template <class Kernel>
struct ByLanes {
  Kernel kernel;

  TORCH_KNN_PORTABLE void operator()(int64_t item) const { kernel(item, OneLane{}); }
};

}  // namespace torch_knn
