#pragma once

// The near pairs of a window, which go by differences. A warp takes a row at a time.

#include "kernels/cuda/distance/warp_gradient.cuh"
#include "kernels/cuda/distance/window.cuh"

namespace torch_knn::cuda {

inline constexpr int kNearThreads = 256;
inline constexpr int kNearBlocks = 2;  // On one multiprocessor.

// Most windows have no near pair, and a small grid ends sooner.
inline unsigned near_blocks(int64_t rows, Device device) {
  return std::min<unsigned>(blocks_for(rows * kWarp, kNearThreads),
                            2 * kNearBlocks * device.multiprocessors);
}

// Calls visit(item, taken row), unless the window has no near pair.
template <class Visit>
__device__ __forceinline__ void for_each_taken_row(const Window& window, Side side, Visit visit) {
  if (*window.last_with_near != window.number) return;
  const int rows = window.own(side).taken.size;
  for (int place = warp_in_grid(); place < window.items.size * rows; place += warps_in_grid()) {
    visit(place / rows, place % rows);
  }
}

// Clears a taken row's bits. Unless it is padding, calls visit(other) with one near row to a lane,
// as an offset within the item or -1. The order depends on the bits alone.
template <class Visit>
__device__ __forceinline__ void for_each_near(const Window& window, Side side, int64_t item,
                                              int64_t row, Visit visit) {
  __shared__ int queues[kNearThreads / kWarp][2 * kWarp];
  int* queue = queues[threadIdx.x / kWarp];
  const WindowSide& other = window.other(side);
  const bool exists = window.own(side).offset_of(row) < window.own(side).part_size;
  auto* cells = reinterpret_cast<ulonglong2*>(near_bits(window, side, item, row));
  const int cell_count = other.taken.size / 128;
  int size = 0;
  int first = -kWarp;
  ulonglong2 bits = {};
  while (true) {
    while (size < kWarp) {
      const bool has_one = (bits.x | bits.y) != 0;
      if (!__any_sync(kAllLanes, has_one)) {
        first += kWarp;
        if (first >= cell_count) break;
        if (first + lane_id() < cell_count) bits = cells[first + lane_id()];
        if ((bits.x | bits.y) != 0) cells[first + lane_id()] = {};
        if (!exists) bits = {};
        continue;
      }
      const int bit = bits.x != 0 ? __ffsll(bits.x) - 1 : 63 + __ffsll(bits.y);
      if (bits.x == 0) bits.y &= bits.y - 1;
      bits.x &= bits.x - 1;
      push_lanes(queue, size, has_one, (first + lane_id()) * 128 + bit);
    }
    if (size == 0) return;
    __syncwarp();
    const int count = min(size, kWarp);
    size -= count;
    const int64_t offset = lane_id() < count ? other.offset_of(queue[size + lane_id()]) : -1;
    __syncwarp();
    visit(offset < other.part_size ? offset : -1);
  }
}

// The whole warp calls near_pairs.grad<kTerm>(side, item, offset, other offset or -1).
template <Term kTerm, Side kSide, class NearPairs>
__device__ __forceinline__ void add_near_pairs(const Window& window, WindowGradients gradients,
                                               const NearPairs& near_pairs) {
  const WindowSide& own = window.own(kSide);
  const WindowSide& other = window.other(kSide);
  for_each_taken_row(window, kSide, [&](int item, int row) {
    const int64_t number = window.items.begin + item;
    const int64_t offset = own.offset_of(row);
    const int64_t source_row = own.first_row(number) + offset;
    float weight = 0;
    for_each_near(window, kSide, item, row, [&](int64_t near) {
      const PairGrad<float> grads[1] = {
          near_pairs.template grad<kTerm>(kSide, number, offset, near)};
      weight += grads[0].upstream;
      if (!gradients.of(kSide)) return;
      add_pair_grads<kTerm>(window.metric, own.source, source_row, 1, other.source,
                            other.first_row(number) + max(near, int64_t{0}), grads,
                            gradients.of(kSide) + source_row * window.width());
    });
    if (kSide == Side::Query || !gradients.of_biases) return;
    weight = sum_lanes<kWarp>(weight);
    if (lane_id() == 0 && weight != 0) gradients.of_biases[source_row] += weight;
  });
}

template <Term kTerm, class NearPairs>
__global__ void __launch_bounds__(kNearThreads, kNearBlocks)
    add_near_gradients(const __grid_constant__ Window window, WindowGradients gradients,
                       const __grid_constant__ NearPairs near_pairs, Side first_side) {
  if (first_side == Side::Query && blockIdx.y == 0) {
    add_near_pairs<kTerm, Side::Query>(window, gradients, near_pairs);
  } else {
    add_near_pairs<kTerm, Side::Corpus>(window, gradients, near_pairs);
  }
}

template <class NearPairs>
void launch_near_gradients(const Window& window, WindowGradients gradients,
                           const NearPairs& near_pairs, Device device) {
  for_each_launch(window, gradients, [&](Side side, unsigned sides, int64_t rows) {
    const dim3 grid(near_blocks(rows, device), sides);
    visit_product_term(window.metric, [&](auto term) {
      add_near_gradients<term.value>
          <<<grid, kNearThreads, 0, device.stream>>>(window, gradients, near_pairs, side);
    });
  });
}

}  // namespace torch_knn::cuda
