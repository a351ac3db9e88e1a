#pragma once

// How neighbour lists, ball queries and farthest points go about their work. Every way gives the
// same result.

#include "tuning/exact_paths.h"

namespace torch_knn::tuning {

// Whether a GPU thread takes an atom. Otherwise a warp does.
bool atoms_walk_by_lanes(int64_t atoms, SearchPath forced);

// Otherwise each query reads the rows in their order, until it has k.
bool ball_uses_tree(const SearchShape& shape, bool is_cpu, SearchPath forced);

// On the CPU, the tree is quicker for a query that reads more rows than this for each in its ball.
int64_t ball_rows_per_hit(int64_t width);

struct SamplingShape {
  Partition items;
  int64_t width;
  int64_t samples;
  bool is_double;
};

// Otherwise each step reads every row.
bool sampling_uses_buckets(const SamplingShape& shape, bool is_cpu, SearchPath forced);

// How many thread blocks share each item in a step that reads every row.
int sampling_shares(const SamplingShape& shape, int multiprocessors);

}  // namespace torch_knn::tuning
