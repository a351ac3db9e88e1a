#pragma once

// Finds the slot of an id: a hash table of slots, with linear probing. Slots are never used twice,
// so a cell whose slot has lost its row needs no erasing, and the table never fills.

#include "kernels/common/atomics.h"
#include "kernels/common/random.h"

namespace torch_knn::ivf {

struct IdTable {
  int32_t* cells;  // -1 where never used.
  int64_t size;
  int64_t* ids;
  int64_t capacity;

  static constexpr int64_t size_for(int64_t capacity) { return capacity + capacity / 2 + 1; }

  TORCH_KNN_PORTABLE int64_t home(int64_t id) const {
    return static_cast<int64_t>(((mix_bits(id) >> 32U) * static_cast<uint64_t>(size)) >> 32U);
  }

  TORCH_KNN_PORTABLE int64_t after(int64_t cell) const { return cell + 1 == size ? 0 : cell + 1; }

  TORCH_KNN_PORTABLE int64_t id_in(int64_t slot) const {
    return slot >= 0 && slot < capacity ? ids[slot] : -1;
  }

  // -1 if it is absent.
  TORCH_KNN_PORTABLE int64_t find(int64_t id) const {
    int64_t cell = home(id);
    for (int64_t step = 0; id >= 0 && step < size && cells[cell] >= 0; ++step) {
      if (id_in(cells[cell]) == id) return cells[cell];
      cell = after(cell);
    }
    return -1;
  }

  // Each cell keeps the greatest slot that comes by, so the table does not depend on timing.
  TORCH_KNN_PORTABLE void insert(int32_t slot) const {
    int64_t cell = home(ids[slot]);
    for (int64_t step = 0; step < size;) {
      const int32_t held = load_atomically(cells + cell);
      const bool is_free = id_in(held) < 0;
      if (is_free || held < slot) {
        if (!replace_atomically(cells + cell, held, slot)) continue;
        if (is_free) return;
        slot = held;
      }
      cell = after(cell);
      ++step;
    }
  }
};

// An item is an id.
struct FindIds {
  IdTable table;
  const int64_t* ids;
  int64_t* slots;

  TORCH_KNN_PORTABLE void operator()(int64_t item) const { slots[item] = table.find(ids[item]); }
};

// An item is a slot. Without `ids`, the slots lose their rows.
struct SetIds {
  IdTable table;
  const int64_t* slots;
  const int64_t* ids;

  TORCH_KNN_PORTABLE void operator()(int64_t item) const {
    table.ids[slots[item]] = ids ? ids[item] : -1;
  }
};

// An item is a row that has been copied to another slot.
struct MoveIds {
  IdTable table;
  const int64_t* sources;
  const int64_t* targets;

  TORCH_KNN_PORTABLE void operator()(int64_t item) const {
    table.ids[targets[item]] = table.ids[sources[item]];
    table.ids[sources[item]] = -1;
  }
};

// An item is a slot that the table lacks. Without `slots`, the items are the slots.
struct InsertSlots {
  IdTable table;
  const int64_t* slots;

  TORCH_KNN_PORTABLE void operator()(int64_t item) const {
    const int64_t slot = slots ? slots[item] : item;
    if (table.id_in(slot) >= 0) table.insert(static_cast<int32_t>(slot));
  }
};

}  // namespace torch_knn::ivf
