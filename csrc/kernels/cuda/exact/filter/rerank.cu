#include "kernels/cuda/core/shared_memory.cuh"
#include "kernels/cuda/exact/filter/rerank.cuh"

namespace torch_knn::cuda {
namespace {

constexpr int kThreads = kRerankWarps * kWarp;

template <class T>
__global__ void __launch_bounds__(kThreads, 9)
    set_thresholds(const __grid_constant__ FilterWork<T> work) {
  set_threshold(work, warp_in_grid());
}

// One thread a query.
__global__ void __launch_bounds__(kThreads)
    accept_best(const __grid_constant__ FilterWork<float> work) {
  const auto& [search, fallback, retry, pilot, scope, corpus, chunk] = work;
  const int64_t index = thread_in_grid();
  const Slot slot = chunk.slots[index];
  if (slot.state == QueryState::Absent) return;
  if (slot.state != QueryState::Packed ||
      !Fp16Bounds(search, corpus.steps).is_telling(slot, chunk.best_scores[index])) {
    return list_for_fallback(search, fallback, slot.item, slot.offset);
  }
  const Item item = search.items[slot.item];
  search.indices[item.output.begin + slot.offset] =
      item.index_base + corpus.indices[scope.rows.first_block(slot.part, kTileRows) * kTileRows +
                                       chunk.best_positions[index]];
}

template <Term kTerm, int kLanes, bool kNarrow, class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == sizeof(float) ? 5 : 3)
    rerank(const __grid_constant__ FilterWork<T> work, const SelectorSpace<T> space,
           const Tightening tightening) {
  __shared__ int64_t queues[kRerankWarps][kWarp];
  rerank_query<kTerm, kLanes, kNarrow>(work, space, tightening, warp_in_grid(),
                                       queues[threadIdx.x / kWarp]);
}

}  // namespace

template <class T>
void launch_set_thresholds(const FilterWork<T>& work, Device device) {
  set_thresholds<<<work.chunk.slot_count() / kRerankWarps, kThreads, 0, device.stream>>>(work);
}

void launch_accept_best(const FilterWork<float>& work, Device device) {
  accept_best<<<work.chunk.slot_count() / kThreads, kThreads, 0, device.stream>>>(work);
}

template <class T>
void launch_rerank(const FilterWork<T>& work, const SelectorSpace<T>& selectors,
                   Tightening tightening, Device device) {
  visit_filter_measure(work.search, [&](auto term, auto lanes) {
    visit_narrowness(work.search, [&](auto narrow) {
      constexpr bool kNarrow = narrow.value && term.value != Term::Bits;
      SharedMemoryKernel<rerank<term.value, lanes.value, kNarrow, T>, kSelectorSharedBytes>::launch(
          work.chunk.slot_count() / kRerankWarps, kThreads, selectors.shared_bytes(kRerankWarps),
          device, work, selectors, tightening);
    });
  });
}

TORCH_KNN_INSTANTIATE(launch_set_thresholds);
TORCH_KNN_INSTANTIATE(launch_rerank);

}  // namespace torch_knn::cuda
