#pragma once

// An IVF index's tensors. Their order and meaning are a stored format, which docs/architecture.md
// describes.

#include <array>
#include <vector>

#include "kernels/common/ivf/id_table.h"
#include "kernels/common/ivf/store.h"
#include "ops/index/tensors.h"

namespace torch_knn::ivf {

inline constexpr int64_t kMaxCapacity = kLargest<int32_t>;

inline constexpr auto kParts = std::to_array<IndexPart>({
    {"header", at::kLong, 1},
    {"centroid_bits", at::kInt, 2},
    {"codebook_bits", at::kInt, 3},
    {"lists", at::kLong, 2},
    {"slot_ids", at::kLong, 1},
    {"codes", at::kInt, 2},
    {"factor_bits", at::kInt, 2},
    {"id_table", at::kInt, 1},
});

// What the operators' `metric` and `storage` arguments say. Kernels cannot wait for the header.
struct Kind {
  Metric metric;
  Storage storage;

  Kind(std::string_view metric_name, std::string_view storage_name);

  // Rows go to the list that is nearest by this.
  Metric list_metric() const {
    return {metric == Metric::Cosine ? Metric::Cosine : Metric::SqEuclidean, 0};
  }

  // A slot's scale, then its inverse norm, as far as they are needed.
  int64_t factors() const {
    return (storage == Storage::Float16 ? 1 : 0) + (metric == Metric::Cosine ? 1 : 0);
  }

  // Of a slot's code. Whole words, but for the last.
  c10::SymInt words(const c10::SymInt& width, const c10::SymInt& pq_dim) const;
};

struct Header {
  int64_t format;
  int64_t metric;
  int64_t storage;
  int64_t size;  // Rows.
  int64_t used;  // The slots from here on have never been given to a list.
  int64_t next_id;
  // What a rebuild repeats.
  int64_t asked_lists;  // 0 to follow the rows.
  int64_t seed;

  static constexpr int64_t kFields = 8;

  static Header of_empty(Kind kind);

  at::Tensor to_tensor(at::Device device) const;
};

struct Index {
  Kind kind;
  at::Tensor header;
  at::Tensor centroid_bits;  // [n_lists, width]
  at::Tensor codebook_bits;  // [pq_dim, 256, widest part]
  at::Tensor lists;          // [3, n_lists]: first slot, slots filled, slots owned.
  at::Tensor slot_ids;       // [capacity]
  at::Tensor codes;          // [capacity, words]
  at::Tensor factor_bits;    // [factors, capacity]
  at::Tensor id_table;       // Empty until an edit needs it.

  // Checks the dtypes and shapes, which is all that kernels rely on. Sizes may be symbolic.
  static Index from(at::TensorList tensors, std::string_view metric, std::string_view storage);

  // Without rows or slots.
  static Index around(Kind kind, const at::Tensor& centroids, const at::Tensor& codebooks,
                      const Header& header);

  std::vector<at::Tensor> tensors() const {
    return {header, centroid_bits, codebook_bits, lists, slot_ids, codes, factor_bits, id_table};
  }

  Named named() const { return {"the index", codes}; }

  void check_width(Named rows) const { check_index_width(rows, centroid_bits.sym_size(1)); }

  // The rest need real tensors.

  int64_t n_lists() const { return centroid_bits.size(0); }
  int64_t width() const { return centroid_bits.size(1); }
  int64_t capacity() const { return slot_ids.size(0); }
  at::Tensor centroids() const { return centroid_bits.view(at::kFloat); }

  // Waits for the device, and checks the header against the kind.
  Header read_header() const;

  Store store() const;

  IdTable table() const;

  // The slots that hold a row, by ascending id. Waits for the device.
  at::Tensor slots_by_id() const;

  // The list that owns each slot, for slots that hold a row.
  at::Tensor lists_of(const at::Tensor& slots) const;

  // [slots, width], with zeros for a slot of -1.
  at::Tensor decode(const at::Tensor& slots, const at::Tensor& their_lists) const;
};

}  // namespace torch_knn::ivf
