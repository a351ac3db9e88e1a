#include "ops/ivf/index.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cstring>

#include "support/each.h"

namespace torch_knn::ivf {
namespace {

// Positions in this are stored in headers.
constexpr std::array<std::string_view, 3> kStorageNames = {"float32", "float16", "pq"};

template <class T>
const T* bits_as(const at::Tensor& bits) {
  return static_cast<const T*>(bits.const_data_ptr());
}

}  // namespace

Kind::Kind(std::string_view metric_name, std::string_view storage_name)
    : metric(parse_index_metric(metric_name)) {
  const auto* found = std::ranges::find(kStorageNames, storage_name);
  TORCH_CHECK(found != kStorageNames.end(), "storage must be float32, float16 or pq, got '",
              storage_name, "'");
  storage = static_cast<Storage>(found - kStorageNames.begin());
}

c10::SymInt Kind::words(const c10::SymInt& width, const c10::SymInt& pq_dim) const {
  if (storage == Storage::Float32) return width;
  return storage == Storage::Float16 ? (width + 1) / 2 : (pq_dim + 3) / 4;
}

Header Header::of_empty(Kind kind) {
  return {
      kIndexFormat, metric_code(kind.metric), static_cast<int64_t>(kind.storage), 0, 0, 0, 0, 0};
}

at::Tensor Header::to_tensor(at::Device device) const {
  static_assert(sizeof(Header) == kFields * sizeof(int64_t));
  const at::Tensor fields = at::empty({kFields}, at::kLong);
  std::memcpy(fields.mutable_data_ptr(), this, sizeof(Header));
  return fields.to(device);
}

Index Index::from(at::TensorList tensors, std::string_view metric, std::string_view storage) {
  check_parts(kParts, tensors);
  Index index = {Kind(metric, storage),
                 tensors[0],
                 tensors[1],
                 tensors[2],
                 tensors[3],
                 tensors[4],
                 tensors[5],
                 tensors[6],
                 tensors[7]};
  const c10::SymInt width = index.centroid_bits.sym_size(1);
  const c10::SymInt capacity = index.slot_ids.sym_size(0);
  const c10::SymInt pq_dim = index.codebook_bits.sym_size(0);
  TORCH_SYM_CHECK(width.sym_ge(1), "the index's centroid_bits must have at least 1 column, got 0");
  check_part_shape("header", index.header, {Header::kFields});
  if (index.kind.storage == Storage::Pq) {
    TORCH_SYM_CHECK(pq_dim.sym_ge(1).sym_and(pq_dim.sym_le(width)),
                    "the index's codebook_bits must have 1 to ", width, " parts, got ", pq_dim);
    check_part_shape("codebook_bits", index.codebook_bits,
                     {pq_dim, kCodewords, (width + pq_dim - 1) / pq_dim});
  }
  check_part_shape("lists", index.lists, {3, index.centroid_bits.sym_size(0)});
  check_part_shape("codes", index.codes, {capacity, index.kind.words(width, pq_dim)});
  check_part_shape("factor_bits", index.factor_bits, {index.kind.factors(), capacity});
  return index;
}

Index Index::around(Kind kind, const at::Tensor& centroids, const at::Tensor& codebooks,
                    const Header& header) {
  const at::TensorOptions words = centroids.options().dtype(at::kInt);
  return {kind,
          header.to_tensor(centroids.device()),
          centroids.view(at::kInt),
          codebooks.view(at::kInt),
          at::zeros({3, centroids.size(0)}, words.dtype(at::kLong)),
          at::empty({0}, words.dtype(at::kLong)),
          at::empty_symint({0, kind.words(centroids.size(1), codebooks.size(0))}, words),
          at::empty({kind.factors(), 0}, words),
          at::empty({0}, words)};
}

Header Index::read_header() const {
  Header fields = {};
  std::memcpy(&fields, header.cpu().contiguous().const_data_ptr(), sizeof(Header));
  check_header(fields.format, fields.metric, kind.metric);
  const auto storage = static_cast<int64_t>(kind.storage);
  const bool is_known = fields.storage >= 0 && fields.storage < std::ssize(kStorageNames);
  TORCH_CHECK(fields.storage == storage, "the index must have storage ", kStorageNames.at(storage),
              ", got ", is_known ? kStorageNames.at(fields.storage) : "an unknown one");
  TORCH_CHECK(fields.size >= 0 && fields.size <= fields.used && fields.used <= capacity() &&
                  fields.next_id >= 0 && fields.asked_lists >= 0,
              "the index is inconsistent: its header does not fit its slots");
  return fields;
}

Store Index::store() const {
  // Not the id table, which another reader may be making.
  check_parts_dense(IndexParts(kParts).first(kParts.size() - 1), tensors());
  TORCH_CHECK(capacity() <= kMaxCapacity && n_lists() <= kMaxCapacity,
              "the index must have at most ", kMaxCapacity, " slots and lists, got ", capacity(),
              " and ", n_lists());
  const auto* factors = bits_as<float>(factor_bits);
  const auto* spans = lists.const_data_ptr<int64_t>();
  return {kind.storage,
          width(),
          n_lists(),
          capacity(),
          codes.size(1),
          bits_as<float>(centroid_bits),
          bits_as<float>(codebook_bits),
          Subspaces::of(width(), kind.storage == Storage::Pq ? codebook_bits.size(0) : 1),
          spans,
          spans + n_lists(),
          slot_ids.const_data_ptr<int64_t>(),
          bits_as<uint32_t>(codes),
          kind.storage == Storage::Float16 ? factors : nullptr,
          kind.metric == Metric::Cosine ? factors + (kind.factors() - 1) * capacity() : nullptr};
}

IdTable Index::table() const {
  check_parts_dense(IndexParts(kParts).last(1), {id_table});
  TORCH_CHECK(id_table.numel() == IdTable::size_for(capacity()),
              "the index's id_table must have 0 or ", IdTable::size_for(capacity()),
              " entries, got ", id_table.numel());
  return {id_table.mutable_data_ptr<int32_t>(), id_table.numel(),
          slot_ids.mutable_data_ptr<int64_t>(), store().capacity};
}

at::Tensor Index::slots_by_id() const {
  const at::Tensor slots = slot_ids.ge(0).nonzero().view(-1);
  return slots.index_select(0, slot_ids.index_select(0, slots).argsort());
}

at::Tensor Index::lists_of(const at::Tensor& slots) const {
  if (n_lists() == 0) return slots;
  // A list without rows may begin where another does.
  const auto [begins, order] = at::where(lists[1].gt(0), lists[0], capacity()).sort();
  return order.take(
      at::searchsorted(begins, slots, /*out_int32=*/false, /*right=*/true).sub(1).clamp_min(0));
}

at::Tensor Index::decode(const at::Tensor& slots, const at::Tensor& their_lists) const {
  at::Tensor rows = at::empty({slots.numel(), width()}, codes.options().dtype(at::kFloat));
  for_each(rows, rows.numel(), 16,
           DecodeRows{store(), slots.const_data_ptr<int64_t>(),
                      their_lists.const_data_ptr<int64_t>(), rows.mutable_data_ptr<float>()});
  return rows;
}

}  // namespace torch_knn::ivf
