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
  int aligned_value_bytes = 0;  // Of the corpus, if each of its rows starts on 16 bytes; or else 0.
  bool largest = false;
  bool has_mask = false;  // On the corpus.
  bool same_group = false;
  bool has_groups = false;
  bool is_rough = false;  // As in SearchRequest.
  bool excludes_self = false;

  template <class T>
  static SearchShape of(const Search<T>& search, bool is_rough = false) {
    const TypedRows<T>& rows = search.corpus;
    const bool is_aligned =
        reinterpret_cast<uintptr_t>(rows.data) % 16 == 0 && rows.width * rows.value_bytes % 16 == 0;
    return {search.items.output,
            search.items.corpus,
            search.query.width,
            search.k,
            search.metric,
            std::is_same_v<T, double>,
            is_aligned ? rows.value_bytes : 0,
            search.largest,
            search.corpus_labels.mask != nullptr,
            search.same_group,
            search.query_labels.groups != nullptr,
            is_rough,
            search.exclude_self};
  }

  bool is_one_item() const { return queries.count == 1 && !is_ragged(); }
  bool is_ragged() const { return queries.ptr != nullptr; }
  int64_t reachable_k() const { return k < corpus.max_size ? k : corpus.max_size; }
};

// The CPU's search asks this too.
bool supports_tree(const SearchShape& shape);

// A forced path is taken if it supports the search.
SearchPath choose_path(const SearchShape& shape, const DeviceProfile& gpu, SearchPath forced);

// For all rows within a radius: a filter, or else searches with a growing k, which is called
// direct.
SearchPath choose_range_path(const SearchShape& shape, const DeviceProfile& gpu, SearchPath forced);

// Where only the device knows which queries are searched: a filter, or the direct search.
SearchPath choose_subset_path(const SearchShape& shape, const DeviceProfile& gpu,
                              SearchPath forced);

// What a filter does besides its round in fp16 or in bits.
struct FilterRounds {
  bool uses_wgmma = false;
  bool is_rough = false;
  bool skips_tiles = false;     // It puts the rows in clustered order for that.
  bool lists_rows = false;      // It packs only those that the mask leaves.
  bool sorts_groups = false;    // Queries meet only the tiles of their own groups.
  bool has_two_phases = false;  // In fp16. An int8 round always has.
  bool starts_in_int8 = false;
  bool refines = false;

  SearchPath recorded_path(bool gave_up_int8 = false) const {
    if (skips_tiles) return SearchPath::Skip;
    if (starts_in_int8 && !gave_up_int8) return SearchPath::Int8;
    return uses_wgmma ? SearchPath::Wgmma : SearchPath::Mma;
  }
};

FilterRounds choose_rounds(const SearchShape& shape, SearchPath filter, SearchPath forced);

// Of the corpus, in the nearest search.
int64_t nearest_splits(const SearchShape& shape, const DeviceProfile& gpu);

// Whether tiles read each row so often that a copy with whole Vec4s pays.
bool padding_pays(const SearchShape& shape);

// Whether an item's differences are taken in tiles, rather than pair by pair.
bool uses_tiles(int64_t queries, int64_t rows, SearchPath forced);

// Whether all pairs are measured on tensor cores, rather than by differences.
bool uses_products(const Pairs<float>& pairs, const DeviceProfile& gpu, SearchPath forced);

}  // namespace torch_knn::tuning
