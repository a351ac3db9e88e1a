#include "ops/ivf/slots.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/full.h>
#include <ATen/ops/repeat_interleave.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/unique_consecutive.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include <mutex>

#include "support/each.h"
#include "support/grouping.h"

namespace torch_knn::ivf {
namespace {

// A full list moves to the unused slots at the end, with room to grow by half. When those run out,
// all lists are laid out anew, each with a quarter to spare and another quarter at the end. So the
// rows that are copied stay in proportion to those added.
constexpr int64_t kSpareShare = 4;
constexpr int64_t kSpareSlots = 2;
constexpr int64_t kProbeCost = 64;

at::Tensor firsts_of(const at::Tensor& sizes) { return sizes.cumsum(0) - sizes; }

// All the slots of the runs with these firsts and sizes.
at::Tensor slots_in(const at::Tensor& firsts, const at::Tensor& sizes, int64_t total) {
  return at::arange(total, firsts.options()) +
         (firsts - firsts_of(sizes))
             .index_select(0, at::repeat_interleave(sizes, std::optional(total)));
}

void check_capacity(int64_t slots) {
  TORCH_CHECK(slots <= kMaxCapacity, "an index has at most ", kMaxCapacity,
              " slots, and this one needs ", slots);
}

Entries entries_at(const Index& index, const at::Tensor& slots) {
  return {{},
          index.slot_ids.index_select(0, slots),
          index.codes.index_select(0, slots),
          index.factor_bits.index_select(1, slots)};
}

// The slots that hold a row, list by list.
struct Occupied {
  at::Tensor slots;
  at::Tensor sizes;

  // Leaves out the slots in `dropped`, where it is defined.
  Occupied(const Index& index, const at::Tensor& dropped) {
    const at::Tensor filled = index.lists[1];
    const at::Tensor all = slots_in(index.lists[0], filled, filled.sum().item<int64_t>());
    at::Tensor is_kept = index.slot_ids.ge(0);
    if (dropped.defined()) is_kept.index_fill_(0, dropped, false);
    const at::Tensor places = is_kept.index_select(0, all).nonzero().view(-1);
    slots = all.index_select(0, places);
    sizes =
        at::searchsorted(places, filled.cumsum(0)) - at::searchsorted(places, firsts_of(filled));
  }
};

// A new index whose lists hold the entries, which are in list order and fill it.
Index filled_with(const Index& index, const Entries& entries, const at::Tensor& sizes,
                  Header header) {
  header.size = header.used = entries.ids.numel();
  return {index.kind,
          header.to_tensor(sizes.device()),
          index.centroid_bits.clone(),
          index.codebook_bits.clone(),
          at::stack({firsts_of(sizes), sizes, sizes}),
          entries.ids,
          entries.codes,
          entries.factor_bits,
          at::empty({0}, index.codes.options())};
}

// Copies by runs, so that no third copy of the rows is needed.
void copy_codes(const Index& from, const at::Tensor& sources, const Index& to,
                const at::Tensor& targets) {
  const int64_t run = ceil_div(1 << 24, from.codes.size(1));
  for (int64_t first = 0; first < sources.numel(); first += run) {
    to.codes.index_copy_(0, targets.slice(0, first, first + run),
                         from.codes.index_select(0, sources.slice(0, first, first + run)));
  }
  to.factor_bits.index_copy_(1, targets, from.factor_bits.index_select(1, sources));
}

// A new index with room for `arrivals` more rows in each list.
Index spread_out(const Index& index, const at::Tensor& dropped, const at::Tensor& arrivals,
                 Header header) {
  const Occupied kept(index, dropped);
  const at::Tensor needed = kept.sizes + arrivals;
  const at::Tensor owned = needed + needed.div(kSpareShare, "floor") + kSpareSlots;
  header.size = kept.slots.numel();
  header.used = owned.sum().item<int64_t>();
  check_capacity(header.used);
  const int64_t capacity = std::min(header.used + header.used / (kSpareShare + 1), kMaxCapacity);
  const at::TensorOptions words = index.codes.options();
  Index wider = {index.kind,
                 header.to_tensor(words.device()),
                 index.centroid_bits.clone(),
                 index.codebook_bits.clone(),
                 at::stack({firsts_of(owned), kept.sizes, owned}),
                 at::full({capacity}, -1, owned.options()),
                 at::zeros({capacity, index.codes.size(1)}, words),
                 at::zeros({index.kind.factors(), capacity}, words),
                 at::empty({0}, words)};
  const at::Tensor targets = slots_in(wider.lists[0], kept.sizes, header.size);
  copy_codes(index, kept.slots, wider, targets);
  wider.slot_ids.index_copy_(0, targets, index.slot_ids.index_select(0, kept.slots));
  return wider;
}

// Readers by id make the table too, and several may come at once, on any streams.
void ensure_id_table(const Index& index) {
  static std::mutex making;
  const auto whole = cpu::InterruptScope::deferred();
  const std::scoped_lock lock(making);
  if (index.id_table.numel() > 0) return;
  Index with_table = index;
  with_table.id_table = at::full({IdTable::size_for(index.capacity())}, -1, index.codes.options());
  for_each(index.codes, index.capacity(), kProbeCost, InsertSlots{with_table.table(), nullptr});
  with_table.id_table[0].item<int32_t>();  // Waits until it is filled.
  index.id_table.set_(with_table.id_table);
}

at::Tensor present_slots(const Index& index, const at::Tensor& ids) {
  const at::Tensor slots = find_slots(index, ids);
  return slots.masked_select(slots.ge(0));
}

// These two allocate nothing.

void clear_slots(const Index& index, const at::Tensor& slots) {
  for_each(slots, slots.numel(), 4,
           SetIds{index.table(), slots.const_data_ptr<int64_t>(), nullptr});
}

void set_ids(const Index& index, const at::Tensor& slots, const at::Tensor& ids) {
  for_each(slots, slots.numel(), 4,
           SetIds{index.table(), slots.const_data_ptr<int64_t>(), ids.const_data_ptr<int64_t>()});
}

// Returns false, with nothing changed, if the unused slots are too few.
bool insert_in_place(const Index& index, const Entries& entries, const Grouping& grouping,
                     const at::Tensor& replaced, Header header) {
  const at::Tensor arrivals = grouping.sizes();
  const at::Tensor filled = index.lists[1];
  const at::Tensor needed = filled + arrivals;
  const at::Tensor moves = needed.gt(index.lists[2]);
  const at::Tensor granted = (needed + needed.div(2, "floor") + kSpareSlots) * moves;
  const at::Tensor moved = filled * moves;
  const at::Tensor totals = at::stack({granted.sum(), moved.sum()}).cpu();
  if (totals[0].item<int64_t>() > index.capacity() - header.used) return false;

  const at::Tensor firsts = at::where(moves, firsts_of(granted) + header.used, index.lists[0]);
  const at::Tensor lists = at::stack({firsts, needed, at::where(moves, granted, index.lists[2])});
  const at::Tensor sources = slots_in(index.lists[0], moved, totals[1].item<int64_t>());
  const at::Tensor targets = slots_in(firsts, moved, sources.numel());
  const at::Tensor slots =
      at::empty_like(entries.ids)
          .index_copy_(0, grouping.order, slots_in(firsts + filled, arrivals, entries.ids.numel()));
  header.size += slots.numel() - replaced.numel();
  header.used += totals[0].item<int64_t>();
  const at::Tensor new_header = header.to_tensor(slots.device());
  ensure_id_table(index);
  // No search reads these slots yet.
  copy_codes(index, sources, index, targets);
  index.codes.index_copy_(0, slots, entries.codes);
  index.factor_bits.index_copy_(1, slots, entries.factor_bits);

  const auto whole = cpu::InterruptScope::deferred();
  clear_slots(index, replaced);
  for_each(
      slots, sources.numel(), 4,
      MoveIds{index.table(), sources.const_data_ptr<int64_t>(), targets.const_data_ptr<int64_t>()});
  set_ids(index, slots, entries.ids);
  for (const at::Tensor& added : {targets, slots}) {
    for_each(added, added.numel(), kProbeCost,
             InsertSlots{index.table(), added.const_data_ptr<int64_t>()});
  }
  index.lists.copy_(lists);
  index.header.copy_(new_header);
  return true;
}

}  // namespace

void check_lists(const Index& index, const Header& header) {
  const at::Tensor lists = index.lists;
  const at::Tensor fits =
      lists.ge(0).all(0) & lists[1].le(lists[2]) & lists[2].le(header.used - lists[0]);
  TORCH_CHECK((fits.all() & lists[2].sum().le(header.used)).item<bool>(),
              "the index is inconsistent: its lists do not fit its slots");
}

Index lay_out(const Index& index, const Entries& entries, Header header) {
  const Grouping grouping(entries.lists, index.n_lists());
  Index unsorted = index;
  unsorted.slot_ids = entries.ids;
  unsorted.codes = entries.codes;
  unsorted.factor_bits = entries.factor_bits;
  return filled_with(index, entries_at(unsorted, grouping.order), grouping.sizes(), header);
}

Index compacted(const Index& index) {
  const Header header = index.read_header();
  check_lists(index, header);
  const Occupied kept(index, {});
  return filled_with(index, entries_at(index, kept.slots), kept.sizes, header);
}

std::optional<Index> insert(const Index& index, const Entries& entries, Header header) {
  check_lists(index, header);
  const Grouping grouping(entries.lists, index.n_lists());
  const at::Tensor replaced = present_slots(index, entries.ids);
  if (insert_in_place(index, entries, grouping, replaced, header)) return std::nullopt;
  Index wider = spread_out(index, replaced, grouping.sizes(), header);
  const bool fits =
      insert_in_place(wider, entries, grouping, replaced.slice(0, 0, 0), wider.read_header());
  TORCH_INTERNAL_ASSERT(fits);
  return wider;
}

std::optional<Index> erase(const Index& index, const at::Tensor& ids, int64_t& erased) {
  Header header = index.read_header();
  check_lists(index, header);
  const at::Tensor slots =
      std::get<0>(at::unique_consecutive(std::get<0>(present_slots(index, ids).sort())));
  erased = slots.numel();
  header.size -= erased;
  // Searches pass over empty slots, which must not come to outnumber the rows by much.
  if (erased > 0 && index.capacity() > 3 * (header.size + kSpareSlots * index.n_lists())) {
    return spread_out(index, slots, at::zeros({index.n_lists()}, slots.options()), header);
  }
  const at::Tensor new_header = header.to_tensor(slots.device());
  const auto whole = cpu::InterruptScope::deferred();
  clear_slots(index, slots);
  index.header.copy_(new_header);
  return std::nullopt;
}

at::Tensor find_slots(const Index& index, const at::Tensor& ids) {
  ensure_id_table(index);
  at::Tensor slots = at::empty_like(ids);
  for_each(
      ids, ids.numel(), kProbeCost,
      FindIds{index.table(), ids.const_data_ptr<int64_t>(), slots.mutable_data_ptr<int64_t>()});
  return slots;
}

}  // namespace torch_knn::ivf
