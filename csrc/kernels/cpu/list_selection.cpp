#include "kernels/cpu/list_selection.h"

namespace torch_knn::cpu {
namespace {

// Has the bits of Store::decode, in loops that vectorise.
void decode_row(const ivf::Store& store, int64_t slot, const float* centroid, float* row) {
  if (store.storage == ivf::Storage::Float16) {
    const auto* halves = reinterpret_cast<const char*>(store.codes + slot * store.words);
    const float scale = store.scales[slot];
    for (int64_t column = 0; column < store.width; ++column) {
      uint16_t bits = 0;
      load(bits, halves + 2 * column);
      row[column] = centroid[column] + ivf::from_half(bits) * scale;
    }
    return;
  }
  for (uint32_t part = 0, column = 0; column < store.width; ++part) {
    const float* value = store.codeword(slot, part);
    for (const uint32_t end = store.subspaces.first_column(part + 1); column < end; ++column) {
      row[column] = centroid[column] + *value++;
    }
  }
}

}  // namespace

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
    decode_row(store, slots.begin + i, store.centroid(list), &decoded_[i * store.width]);
  }
  view_.corpus.values = decoded_.data();
}

}  // namespace torch_knn::cpu
