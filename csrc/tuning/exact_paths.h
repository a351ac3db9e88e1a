#pragma once

// Which path an exact search takes on a GPU. All give the same result.

#include "kernels/common/problem.h"
#include "tuning/device_profile.h"
#include "tuning/paths.h"

namespace torch_knn::tuning {

struct SearchShape {
  Partition queries;  // Plans see whether a batch is ragged, but not its offsets.
  Partition corpus;
  int64_t width;
  int64_t k;
  Metric metric;
  bool is_double;
  bool largest = false;
  bool has_groups = false;
  bool is_rough = false;  // As in SearchRequest.

  template <class T>
  static SearchShape of(const Search<T>& search, bool is_rough = false) {
    return {search.items.output,
            search.items.corpus,
            search.query.width,
            search.k,
            search.metric,
            std::is_same_v<T, double>,
            search.largest,
            search.query_labels.groups != nullptr,
            is_rough};
  }

  bool is_ragged() const { return queries.ptr != nullptr; }
  int64_t reachable_k() const { return k < corpus.max_size ? k : corpus.max_size; }
};

// The CPU's search asks this too.
bool supports_tree(const SearchShape& shape);

// A forced path is taken if it supports the search.
SearchPath choose_path(const SearchShape& shape, const DeviceProfile& gpu, SearchPath forced);

// Where only the device knows which queries are searched: a filter, or the direct search.
SearchPath choose_subset_path(const SearchShape& shape, const DeviceProfile& gpu,
                              SearchPath forced);

// Whether a filter puts the rows in clustered order, and skips tiles.
bool skips_tiles(const SearchShape& shape, SearchPath forced);

// Whether tiles read each row so often that a copy with whole Vec4s pays.
bool padding_pays(const SearchShape& shape);

// Whether an item's differences are taken in tiles, rather than pair by pair.
bool uses_tiles(int64_t queries, int64_t rows, SearchPath forced);

// Whether all pairs are measured on tensor cores, rather than by differences.
bool uses_products(const Pairs<float>& pairs, const DeviceProfile& gpu, SearchPath forced);

}  // namespace torch_knn::tuning
