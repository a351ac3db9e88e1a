#include "kernels/cuda/exact/filter/rerank.cuh"
#include "kernels/cuda/exact/filter/within.h"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = kRerankWarps * kWarp;

// A thread takes a slot.
template <class T>
__global__ void __launch_bounds__(kThreads)
    open_within(const __grid_constant__ FilterWork<T> work) {
  const int64_t slot = thread_in_grid();
  const bool is_packed = work.chunk.slots[slot].state == QueryState::Packed;
  open_list(work.chunk, slot,
            is_packed ? threshold_from_neighbor(work, slot, Candidate<T>{work.search.radius, 0})
                      : kNaN<float>);
}

// In these, a warp does.

__global__ void __launch_bounds__(kThreads)
    count_hit_lines(const Chunk chunk, const HitTable table) {
  const int64_t slot = warp_in_grid();
  if (slot >= table.queries) return;
  const int size = chunk.list_sizes[slot];
  const bool is_complete =
      chunk.slots[slot].state == QueryState::Packed && size <= chunk.list_capacity;
  int hits = 0;
  for (int i = lane_id(); is_complete && i < size; i += kWarp) {
    hits += __popc(chunk.hit_masks[slot * chunk.list_capacity + i].bits);
  }
  hits = count_lanes(hits);
  if (lane_id() != 0) return;
  const bool is_listed = is_complete && hits <= table.most_hits;
  table.is_listed[slot] = is_listed;
  table.ends[slot] = is_listed ? ceil_div(hits, kWarp) : 0;
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    write_hit_lines(const __grid_constant__ FilterWork<T> work, const HitTable table) {
  __shared__ int64_t queues[kRerankWarps][kWarp];
  const int64_t slot = warp_in_grid();
  if (slot >= table.queries) return;
  int64_t* queue = queues[threadIdx.x / kWarp];
  const Shortlist list(work.search, work.chunk, slot, kLargest<int>, kth_highest);
  Survivors survivors(list);
  for (int64_t line = slot > 0 ? table.ends[slot - 1] : 0; line < table.ends[slot]; ++line) {
    const int size = survivors.next(queue);
    table.indices[line * kWarp + lane_id()] =
        lane_id() < size ? int64_t{work.corpus.indices[queue[lane_id()]]} : -1;
    if (lane_id() == 0) table.slots[line] = slot;
  }
}

}  // namespace

template <class T>
void launch_open_within(const FilterWork<T>& work, Device device) {
  open_within<<<work.chunk.slot_count() / kThreads, kThreads, 0, device.stream>>>(work);
}

void launch_count_hit_lines(const Chunk& chunk, const HitTable& table, Device device) {
  count_hit_lines<<<ceil_div(table.queries, kRerankWarps), kThreads, 0, device.stream>>>(chunk,
                                                                                         table);
}

template <class T>
void launch_write_hit_lines(const FilterWork<T>& work, const HitTable& table, Device device) {
  write_hit_lines<<<ceil_div(table.queries, kRerankWarps), kThreads, 0, device.stream>>>(work,
                                                                                         table);
}

TORCH_KNN_INSTANTIATE(launch_open_within);
TORCH_KNN_INSTANTIATE(launch_write_hit_lines);

}  // namespace torch_knn::cuda
