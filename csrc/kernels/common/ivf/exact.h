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

// Decodes the unmasked rows in a run of slots, and leaves the other rows as they are. An item is a
// part of a list.
struct DecodeRun {
  static constexpr int64_t kParts = 32;

  RowList queries;
  Store store;
  Span run;
  const bool* mask;  // By slot; may be null.
  float* rows;

  template <class Team>
  TORCH_KNN_PORTABLE void operator()(int64_t item, Team /*team*/) const {
    if (queries.is_empty()) return;
    const int64_t list = item / kParts;
    const Span slots = store.span(list);
    const int64_t begin = slots.begin > run.begin ? slots.begin : run.begin;
    for (int64_t slot = begin + item % kParts;
         slot < slots.begin + slots.size && slot < run.begin + run.size; slot += kParts) {
      if (!mask || mask[slot]) decode<Team>(slot, store.centroid(list));
    }
  }

 private:
  // Has the bits of Store::decode, in loops that vectorise.
  template <class Team>
  TORCH_KNN_PORTABLE void decode(int64_t slot, const float* centroid) const {
    float* row = rows + (slot - run.begin) * store.width;
    const auto width = static_cast<uint32_t>(store.width);
    if (store.inverse_norm(slot) == 0) {
      for (uint32_t column = Team::rank(); column < width; column += Team::kSize) row[column] = 0;
    } else if (store.storage == Storage::Float16) {
      const uint32_t* words = store.codes + slot * store.words;
      const float scale = store.scales[slot];
      for (int64_t i = Team::rank(); i < width / 2; i += Team::kSize) {
        row[2 * i] = centroid[2 * i] + from_half(words[i]) * scale;
        row[2 * i + 1] = centroid[2 * i + 1] + from_half(words[i] >> 16U) * scale;
      }
      if (width % 2 == 1 && Team::rank() == 0) {
        row[width - 1] = centroid[width - 1] + store.residual(slot, width - 1);
      }
    } else {
      const Subspaces cut = store.subspaces;
      for (uint32_t part = Team::rank(); cut.first_column(part) < width; part += Team::kSize) {
        const float* value = store.codeword(slot, part);
        for (uint32_t i = cut.first_column(part); i < cut.first_column(part + 1); ++i) {
          row[i] = centroid[i] + *value++;
        }
      }
    }
  }
};

}  // namespace torch_knn::ivf
