#pragma once

// Puts entries into slots, and takes them out. Every function allocates all that it needs before it
// changes anything, so a failure leaves the index as it was.

#include "ops/ivf/encode.h"

namespace torch_knn::ivf {

// Searches clamp the lists, but edits rely on them.
void check_lists(const Index& index, const Header& header);

// A new index with the same centroids, and these entries in just as many slots.
Index lay_out(const Index& index, const Entries& entries, Header header);

// A new index with the same rows in just as many slots.
Index compacted(const Index& index);

// These change the index in place, or leave it and return a new one.

std::optional<Index> insert(const Index& index, const Entries& entries, Header header);

std::optional<Index> erase(const Index& index, const at::Tensor& ids, int64_t& erased);

// The slot of each of the flat `ids`, or -1. Makes the id table, if there is none yet.
at::Tensor find_slots(const Index& index, const at::Tensor& ids);

}  // namespace torch_knn::ivf
