#pragma once

// Puts entries into slots, and takes them out.

#include "ops/index/ivf/encode.h"
#include "support/grouping.h"

namespace torch_knn::ivf {

// Searches clamp the lists, but edits rely on them.
void check_lists(const Index& index, const Header& header);

// A new index with the same centroids, and these entries in just as many slots. It needs a header.
Index lay_out(const Index& index, const Entries& entries);

// A new index with the same rows in just as many slots.
Index compacted(const Index& index);

// How many rows each list holds.
at::Tensor rows_by_list(const Index& index);

// The same index with an id table, made if there is none yet.
Index with_id_table(Index index);

// The slot of each of the flat `ids`, or -1. The index must have its id table.
at::Tensor find_slots(const Index& index, const at::Tensor& ids);

// The next value of an index, after one insertion or erasure. It shares what it can with the last
// value, and writes nothing that a search of that one reads.
class Draft {
 public:
  Index index;
  Header header;  // The index's own is out of date.

  // `last` must have its id table. Without `owns_spare_slots`, new rows go into a copy of it.
  Draft(Index last, const Header& fields, bool owns_spare_slots);

  // `replaced` are the slots of the entries' ids that are present.
  void insert(const Entries& entries, const at::Tensor& replaced);

  // The slots are distinct, and hold rows.
  void erase(const at::Tensor& slots);

  bool owns_spare_slots() const { return owns_spare_slots_; }

  // Whether it differs from the last value by a few ids alone, and has moved no row.
  bool is_small_change() const { return shares_ids_ && !sources_.defined(); }

  // Overwrites the ids and their table. It allocates nothing.
  void write_ids() const;

  // The value, with ids of its own. It still needs `header`.
  Index finish();

 private:
  bool append(const Entries& entries, const Grouping& grouping);

  void spread_out(const at::Tensor& arrivals);

  bool owns_spare_slots_;
  bool shares_ids_ = true;
  // What write_ids does. Each is undefined where there is nothing.
  at::Tensor cleared_;
  at::Tensor sources_;
  at::Tensor targets_;
  at::Tensor new_slots_;
  at::Tensor new_ids_;
};

}  // namespace torch_knn::ivf
