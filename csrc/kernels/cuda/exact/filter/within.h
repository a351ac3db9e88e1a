#pragma once

// The filter as a search for all rows within the radius. That gives the thresholds, so one
// collecting scan does. For one item in fp16.

#include "kernels/cuda/exact/filter/steps.h"

namespace torch_knn::cuda {

// The rows that passed, as a table whose every line of 32 belongs to one slot.
struct HitTable {
  int64_t queries;  // The slots that have one.
  int64_t most_hits;
  bool* is_listed;  // By slot. If not, it has no lines, and needs another search.
  int64_t* ends;    // By slot: first its number of lines, and then the sum of those up to it.
  int64_t* slots;   // By line.
  int64_t* indices;
};

template <class T>
void launch_open_within(const FilterWork<T>& work, Device device);

void launch_count_hit_lines(const Chunk& chunk, const HitTable& table, Device device);

template <class T>
void launch_write_hit_lines(const FilterWork<T>& work, const HitTable& table, Device device);

}  // namespace torch_knn::cuda
