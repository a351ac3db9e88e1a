#include "ops/sparse/operands.h"

#include "support/parallel_for.h"

namespace torch_knn::sparse {
namespace {

Kind parse_kind(std::string_view name, double p) {
  if (name == "hellinger") return Kind::Hellinger;
  switch (parse_metric(name, p).kind) {
    case Metric::Euclidean:
      return Kind::Euclidean;
    case Metric::SqEuclidean:
      return Kind::SqEuclidean;
    case Metric::Cosine:
      return Kind::Cosine;
    case Metric::InnerProduct:
      return Kind::InnerProduct;
    case Metric::Manhattan:
      return Kind::Manhattan;
    case Metric::Jaccard:
      return Kind::Jaccard;
    default:
      TORCH_CHECK(
          false,
          "metric must be euclidean, sqeuclidean, cosine, inner_product, manhattan, jaccard "
          "or hellinger for sparse rows, got '",
          name, "'");
  }
}

at::TensorOptions check_inputs(Named query, Named corpus) {
  for (const Named& rows : {query, corpus}) {
    const at::Tensor& given = rows.tensor;
    TORCH_CHECK(is_sparse(given), rows.name,
                " must be sparse if the other input is, got a dense tensor. "
                "Convert it with to_sparse_csr().");
    TORCH_CHECK(given.dim() == 2 && given.dense_dim() == 0, rows.name,
                " must be a matrix [rows, columns] if it is sparse, got ", given.sizes());
    TORCH_CHECK(!given.is_complex(), rows.name, " must hold real numbers, got ",
                given.scalar_type());
    TORCH_CHECK(given.is_cpu() || given.is_cuda(), rows.name,
                " must be on the CPU or a GPU if it is sparse, got ", given.device());
    check_count("the number of sparse rows", given.size(0), 0);
  }
  TORCH_CHECK(corpus.tensor.device() == query.tensor.device(), corpus.name,
              " must be on the device of ", query.name, " (", query.tensor.device(), "), got ",
              corpus.tensor.device());
  TORCH_CHECK(corpus.tensor.size(1) == query.tensor.size(1), corpus.name, " must be as wide as ",
              query.name, " (", query.tensor.size(1), "), got ", corpus.tensor.size(1));
  const bool is_double =
      query.tensor.scalar_type() == at::kDouble || corpus.tensor.scalar_type() == at::kDouble;
  return at::TensorOptions(query.tensor.device()).dtype(is_double ? at::kDouble : at::kFloat);
}

// SciPy's matrices often have their columns out of order, and PyTorch takes them unchecked.
Csr in_order(Csr rows) {
  const at::Tensor owners = at::repeat_interleave(rows.offsets.diff());
  if ((rows.columns.diff().gt(0) | owners.diff().gt(0)).all().item<bool>()) return rows;
  const at::Tensor by_column = rows.columns.argsort(/*stable=*/true, 0, false);
  const at::Tensor order =
      by_column.take(owners.take(by_column).argsort(/*stable=*/true, 0, false));
  const at::Tensor columns = rows.columns.take(order);
  // A column that a row has twice counts as the sum. Unlike index_add's, this one repeats on CUDA.
  const at::Tensor is_new =
      at::constant_pad_nd(columns.diff().ne(0) | owners.diff().ne(0), {1, 0}, true);
  const at::Tensor counts = is_new.cumsum(0);
  const at::Tensor kept = columns.masked_select(is_new);
  return {at::constant_pad_nd(counts, {1, 0}).take(rows.offsets), kept,
          rows.values.new_zeros(kept.sizes())
              .index_put({counts - 1}, rows.values.index_select(0, order), /*accumulate=*/true)};
}

Csr parts_of(const at::Tensor& rows) {
  if (rows.layout() == at::kSparseCsr) {
    return {rows.crow_indices(), rows.col_indices(), rows.values()};
  }
  const at::Tensor entries = rows.to_sparse().coalesce();
  const at::Tensor owners = entries.indices()[0].contiguous();
  return {at::searchsorted(owners, at::arange(rows.size(0) + 1, owners.options())),
          entries.indices()[1], entries.values()};
}

Csr read_csr(Named given, Kind metric) {
  const at::Tensor& csr = given.tensor;
  const auto [offsets, columns, values] = parts_of(csr);
  Csr rows = {offsets.to(at::kLong).contiguous(), columns.to(at::kLong).contiguous(),
              values.to(at::kDouble).contiguous()};
  const int64_t stored = rows.values.numel();
  TORCH_CHECK(
      rows.offsets.numel() == csr.size(0) + 1 && rows.columns.numel() == stored &&
          (rows.offsets[0].eq(0) & rows.offsets[-1].eq(stored) & rows.offsets.diff().ge(0).all())
              .item<bool>(),
      given.name, " must have crow_indices that rise from 0 to its ", stored,
      " stored values, got others");
  const at::Tensor is_outside = rows.columns.lt(0) | rows.columns.ge(csr.size(1));
  TORCH_CHECK(!is_outside.any().item<bool>(), given.name, " must have col_indices within [0, ",
              csr.size(1), "), got ", rows.columns.masked_select(is_outside)[0].item<int64_t>());
  if (stored > 1) rows = in_order(rows);
  TORCH_CHECK(metric != Kind::Hellinger || !rows.values.lt(0).any().item<bool>(), given.name,
              " must not be negative for the metric hellinger, got ",
              rows.values.min().item<double>());
  return rows;
}

}  // namespace

PreparedRows::PreparedRows(Csr rows, Kind metric)
    : given(std::move(rows)),
      values(at::empty_like(given.values)),
      sizes(at::empty({given.offsets.numel() - 1}, values.options())),
      scales(at::empty_like(sizes)) {
  const c10::DeviceGuard device(values.device());
  parallel_for(values, sizes.numel(), 16 * (1 + values.numel() / given.offsets.numel()),
               PrepareRows{metric, given.offsets.const_data_ptr<int64_t>(),
                           given.values.const_data_ptr<double>(), values.mutable_data_ptr<double>(),
                           sizes.mutable_data_ptr<double>(), scales.mutable_data_ptr<double>()});
}

Rows PreparedRows::view() const {
  return {given.offsets.const_data_ptr<int64_t>(), given.columns.const_data_ptr<int64_t>(),
          values.const_data_ptr<double>(), sizes.const_data_ptr<double>(), sizes.numel()};
}

Operands::Operands(Named given_query, Named given_corpus, std::string_view metric_name, double p)
    : metric(parse_kind(metric_name, p)),
      distance_options(check_inputs(given_query, given_corpus)),
      query(read_csr(given_query, metric), metric),
      corpus(given_corpus.tensor.is_same(given_query.tensor)
                 ? query
                 : PreparedRows(read_csr(given_corpus, metric), metric)) {}

}  // namespace torch_knn::sparse
