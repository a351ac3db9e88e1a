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

// Positions in these are stored in headers.
constexpr std::array<std::string_view, 3> kStorageNames = {"float32", "float16", "pq"};
constexpr std::array<std::string_view, 4> kMetricNames = {"euclidean", "sqeuclidean", "cosine",
                                                          "inner_product"};
constexpr std::array kMetrics = {Metric::Euclidean, Metric::SqEuclidean, Metric::Cosine,
                                 Metric::InnerProduct};

template <class Values, class Value>
int64_t position_in(const Values& values, Value value) {
  return std::ranges::find(values, value) - values.begin();
}

template <class Names>
std::string_view name_at(const Names& names, int64_t position) {
  return position >= 0 && position < std::ssize(names) ? names.at(position) : "unknown";
}

void check_shape(size_t which, at::TensorList tensors, c10::SymIntArrayRef shape) {
  const c10::SymIntArrayRef own = tensors[which].sym_sizes();
  for (size_t i = 0; i < shape.size(); ++i) {
    TORCH_SYM_CHECK(own[i].sym_eq(shape[i]), "the index's ", kTensorNames.at(which),
                    " must have shape ", shape, ", got ", own);
  }
}

template <class T>
const T* bits_as(const at::Tensor& bits) {
  return static_cast<const T*>(bits.const_data_ptr());
}

}  // namespace

Kind::Kind(std::string_view metric_name, std::string_view storage_name) {
  const int64_t position =
      position_in(kMetricNames, metric_name == "l2" ? "euclidean" : metric_name);
  TORCH_CHECK(position < std::ssize(kMetricNames),
              "metric must be euclidean, sqeuclidean, cosine or inner_product for an index, got '",
              metric_name, "'");
  metric = {kMetrics.at(position), 0};
  TORCH_CHECK(position_in(kStorageNames, storage_name) < std::ssize(kStorageNames),
              "storage must be float32, float16 or pq, got '", storage_name, "'");
  storage = static_cast<Storage>(position_in(kStorageNames, storage_name));
}

c10::SymInt Kind::words(const c10::SymInt& width, const c10::SymInt& pq_dim) const {
  if (storage == Storage::Float32) return width;
  return storage == Storage::Float16 ? (width + 1) / 2 : (pq_dim + 3) / 4;
}

Header Header::of_empty(Kind kind) {
  return {kFormat,
          position_in(kMetrics, kind.metric.kind),
          static_cast<int64_t>(kind.storage),
          0,
          0,
          0,
          0,
          0};
}

at::Tensor Header::to_tensor(at::Device device) const {
  static_assert(sizeof(Header) == kFields * sizeof(int64_t));
  const at::Tensor fields = at::empty({kFields}, at::kLong);
  std::memcpy(fields.mutable_data_ptr(), this, sizeof(Header));
  return fields.to(device);
}

Index Index::from(at::TensorList tensors, std::string_view metric, std::string_view storage) {
  TORCH_CHECK(tensors.size() == kTensorNames.size(), "index must be a list of ",
              kTensorNames.size(), " tensors, got ", tensors.size());
  constexpr std::array kRanks = {1, 2, 3, 2, 1, 2, 2, 1};
  for (size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor& tensor = tensors[i];
    const at::ScalarType dtype = i == 0 || i == 3 || i == 4 ? at::kLong : at::kInt;
    check_same_device({kTensorNames.at(i), tensor}, {"the index's header", tensors[0]});
    TORCH_CHECK(tensor.scalar_type() == dtype && tensor.dim() == kRanks.at(i), "the index's ",
                kTensorNames.at(i), " must be ", dtype, " with ", kRanks.at(i), " dimensions, got ",
                tensor.scalar_type(), " of shape ", tensor.sym_sizes());
  }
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
  check_shape(0, tensors, {Header::kFields});
  if (index.kind.storage == Storage::Pq) {
    TORCH_SYM_CHECK(pq_dim.sym_ge(1).sym_and(pq_dim.sym_le(width)),
                    "the index's codebook_bits must have 1 to ", width, " parts, got ", pq_dim);
    check_shape(2, tensors, {pq_dim, kCodewords, (width + pq_dim - 1) / pq_dim});
  }
  check_shape(3, tensors, {3, index.centroid_bits.sym_size(0)});
  check_shape(5, tensors, {capacity, index.kind.words(width, pq_dim)});
  check_shape(6, tensors, {index.kind.factors(), capacity});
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

void Index::check_width(Named rows) const {
  TORCH_SYM_CHECK(rows.tensor.sym_size(-1).sym_eq(centroid_bits.sym_size(1)), rows.name,
                  " must have as many columns as the index (", centroid_bits.sym_size(1), "), got ",
                  rows.tensor.sym_size(-1));
}

Header Index::read_header() const {
  Header fields = {};
  std::memcpy(&fields, header.cpu().contiguous().const_data_ptr(), sizeof(Header));
  TORCH_CHECK(fields.format == kFormat, "the index has format ", fields.format,
              ", and this torch_knn reads formats up to ", kFormat,
              fields.format > kFormat ? ". It needs a newer torch_knn." : "");
  const Header own = Header::of_empty(kind);
  TORCH_CHECK(fields.metric == own.metric && fields.storage == own.storage,
              "the index must have metric ", name_at(kMetricNames, own.metric), " and storage ",
              name_at(kStorageNames, own.storage), ", got ", name_at(kMetricNames, fields.metric),
              " and ", name_at(kStorageNames, fields.storage));
  TORCH_CHECK(fields.size >= 0 && fields.size <= fields.used && fields.used <= capacity() &&
                  fields.next_id >= 0 && fields.asked_lists >= 0,
              "the index is inconsistent: its header does not fit its slots");
  return fields;
}

Store Index::store() const {
  const std::array all = {&header,   &centroid_bits, &codebook_bits, &lists,
                          &slot_ids, &codes,         &factor_bits,   &id_table};
  for (size_t i = 0; i < all.size(); ++i) {
    TORCH_CHECK(all.at(i)->is_contiguous() &&
                    reinterpret_cast<uintptr_t>(all.at(i)->const_data_ptr()) % 16 == 0,
                "the index's ", kTensorNames.at(i),
                " must be contiguous and start on 16 bytes, got a view that is not");
  }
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
  TORCH_CHECK(id_table.numel() == IdTable::size_for(capacity()),
              "the index's id_table must have 0 or ", IdTable::size_for(capacity()),
              " entries, got ", id_table.numel());
  return {id_table.mutable_data_ptr<int32_t>(), id_table.numel(),
          slot_ids.mutable_data_ptr<int64_t>(), store().capacity};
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
