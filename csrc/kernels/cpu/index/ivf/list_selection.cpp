#include "kernels/cpu/index/ivf/list_selection.h"

namespace torch_knn::cpu {

ListSelection::ListSelection(const ivf::ListSearch& search, std::span<const int64_t> queries,
                             int64_t list, Span slots, SharedMatches& matches,
                             InstructionSet instructions, std::pmr::memory_resource* memory)
    : lists_(search),
      queries_(queries),
      first_slot_(slots.begin),
      matches_(matches),
      measure_(search.metric, search.store.width, instructions),
      decoded_(memory) {
  const ivf::Store& store = search.store;
  view_.query = search.query;
  view_.metric = search.metric;
  view_.corpus = {store.values(slots.begin), slots.size, store.width,
                  store.inverse_norms ? store.inverse_norms + slots.begin : nullptr};
  if (store.storage == ivf::Storage::Float32) return;
  decoded_.resize(slots.size * store.width);
  for (int64_t i = 0; i < slots.size; ++i) {
    store.decode_row(slots.begin + i, store.centroid(list), &decoded_[i * store.width]);
  }
  view_.corpus.data = decoded_.data();
}

}  // namespace torch_knn::cpu
