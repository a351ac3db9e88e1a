#pragma once

// Presents an index's rows to an exact search. Each kernel does nothing if no query is listed.

#include "kernels/common/ivf/search.h"
#include "kernels/common/row_list.h"

namespace torch_knn::ivf {

// Turns labels by id into labels by slot. An item is a slot.
struct LabelSlots {
  RowList queries;
  ListSearch search;
  bool* mask;
  int64_t* groups;  // Null without groups.

  TORCH_KNN_PORTABLE void operator()(int64_t slot) const {
    if (queries.is_empty()) return;
    const int64_t id = search.store.ids[slot];
    mask[slot] = search.takes_part(id);
    if (groups) groups[slot] = mask[slot] ? search.id_group(id) : -1;
  }
};

// Sets the mask for the ids that are present and take part. An item is a slot.
struct MarkPresentIds {
  RowList queries;
  ListSearch search;
  bool* mask;

  TORCH_KNN_PORTABLE void operator()(int64_t slot) const {
    if (queries.is_empty()) return;
    const int64_t id = search.store.ids[slot];
    if (search.takes_part(id)) mask[id] = true;
  }
};

// Decodes a run of slots, and leaves the other rows as they are. An item is a part of a list.
struct DecodeRun {
  static constexpr int64_t kParts = 32;

  RowList queries;
  Store store;
  Span run;
  float* rows;

  template <class Team>
  TORCH_KNN_PORTABLE void operator()(int64_t item, Team /*team*/) const {
    if (queries.is_empty()) return;
    const int64_t list = item / kParts;
    const Span slots = store.span(list);
    const int64_t begin = slots.begin > run.begin ? slots.begin : run.begin;
    for (int64_t slot = begin + item % kParts;
         slot < slots.begin + slots.size && slot < run.begin + run.size; slot += kParts) {
      float* row = rows + (slot - run.begin) * store.width;
      const bool is_zero = store.inverse_norm(slot) == 0;
      for (uint32_t column = Team::rank(); column < store.width; column += Team::kSize) {
        row[column] = is_zero ? 0 : store.decode(slot, list, column);
      }
    }
  }
};

}  // namespace torch_knn::ivf
