#include "ops/index/ivf/encode.h"

#include <limits>

#include "kernels/common/index/ivf/quantise.h"
#include "ops/distance/distance.h"
#include "ops/exact/request.h"
#include "ops/index/ivf/spill.h"
#include "ops/kmeans/lloyd.h"
#include "support/batch_layout.h"
#include "support/parallel_for.h"

namespace torch_knn::ivf {
namespace {

void note_id(int64_t id, Header& header) {
  header.highest_id = std::max(header.highest_id, id);
  header.next_id = std::max(header.next_id, id + 1);
}

at::Tensor residuals(Kind kind, const at::Tensor& rows, const at::Tensor& centroids,
                     const at::Tensor& lists) {
  return (kind.metric == Metric::Cosine ? unit_rows(rows) : rows) -
         centroids.index_select(0, lists);
}

at::Tensor cut_into_parts(const at::Tensor& rows, int64_t pq_dim) {
  const Subspaces cut = Subspaces::of(rows.size(1), pq_dim);
  const int64_t wide = cut.wide_parts;
  const int64_t border = cut.first_column(cut.wide_parts);
  const at::Tensor parts = at::zeros({pq_dim, rows.size(0), cut.widest()}, rows.options());
  const at::Tensor by_row = parts.transpose(0, 1);
  by_row.slice(1, 0, wide).copy_(rows.slice(1, 0, border).unflatten(1, {wide, cut.widest()}));
  by_row.slice(1, wide)
      .slice(2, 0, cut.narrow)
      .copy_(rows.slice(1, border).unflatten(1, {pq_dim - wide, cut.narrow}));
  return parts;
}

// NaN is out of range too.
void check_range(const at::Tensor& sizes) {
  TORCH_CHECK(sizes.max().item<float>() < kMostResidual,
              "x must lie within 8e37 of the centroids to be compressed, got a row that does not");
}

// These two fill the codes of some entries, which start as zeros, and all factors but the norms.

void quantise(const Index& index, const at::Tensor& rows, const Entries& entries) {
  const at::Tensor norms =
      index.kind.metric == Metric::Cosine ? inverse_norms_of(rows) : at::Tensor();
  const at::Tensor factors = entries.factor_bits.view(at::kFloat);
  const bool has_fits = index.kind.storage == Storage::Rabitq;
  parallel_for_teams(rows, rows.size(0), 16 * index.width(),
                     QuantiseRows{index.store(), rows_view<float>(rows, norms),
                                  entries.lists.const_data_ptr<int64_t>(),
                                  static_cast<uint32_t*>(entries.codes.mutable_data_ptr()),
                                  factors[0].mutable_data_ptr<float>(),
                                  has_fits ? factors[1].mutable_data_ptr<float>() : nullptr});
  check_range(factors[0]);
}

void code_differences(const Index& index, const at::Tensor& rows, const Entries& entries) {
  const at::Tensor differences = residuals(index.kind, rows, index.centroids(), entries.lists);
  const at::Tensor largest = differences.abs().amax(1);
  check_range(largest);
  const at::Tensor factors = entries.factor_bits.view(at::kFloat);
  if (index.kind.storage == Storage::Float16) {
    // Each row uses fp16's whole range.
    const at::Tensor scales = (largest * 0x1p-15).clamp_min(std::numeric_limits<float>::min());
    entries.codes.view(at::kHalf)
        .slice(1, 0, index.width())
        .copy_(differences / scales.unsqueeze(1));
    factors[0].copy_(scales);
  } else {
    const at::Tensor codebooks = index.codebook_bits.view(at::kFloat);
    const at::Tensor parts = cut_into_parts(differences, codebooks.size(0));
    const at::Tensor codewords =
        std::get<1>(search_rows(parts, codebooks, 1, {Metric::SqEuclidean, 0}, /*is_rough=*/true));
    entries.codes.view(at::kByte).slice(1, 0, codebooks.size(0)).copy_(codewords.squeeze(2).t());
  }
}

void compress(const Index& index, const at::Tensor& rows, const Entries& entries) {
  if (has_byte_levels(index.kind.storage)) {
    quantise(index, rows, entries);
  } else {
    code_differences(index, rows, entries);
  }
  if (index.kind.metric != Metric::Cosine) return;
  const at::Tensor factors = entries.factor_bits.view(at::kFloat);
  // First the given rows' norms, which tell decoding the zero rows; then the decoded rows'.
  factors[-1].copy_(inverse_norms_of(rows));
  Index view = index;
  view.codes = entries.codes.clone();
  view.factor_bits = entries.factor_bits.clone(at::MemoryFormat::Contiguous);
  view.slot_ids = at::arange(rows.size(0), entries.lists.options());

  factors[-1].copy_(inverse_norms_of(view.decode(view.slot_ids, entries.lists)));
}

}  // namespace

at::Tensor checked_ids(const at::Tensor& ids, int64_t least, Named reference) {
  check_same_device({"ids", ids}, reference);
  check_integer({"ids", ids});
  at::Tensor flat = ids.to(at::kLong).contiguous().view(-1);
  const int64_t lowest = flat.numel() > 0 ? flat.min().item<int64_t>() : 0;
  TORCH_CHECK(lowest >= least, "ids must not be negative",
              least < 0 ? ", except for -1 (padding)" : "", ", got ", lowest);
  return flat;
}

at::Tensor ids_for(const at::Tensor& rows, const OptionalTensor& ids, int64_t first,
                   Header& header) {
  const int64_t count = rows.size(0);
  if (!ids) {
    TORCH_CHECK(first <= kLargest<int64_t> - count, "ids must be given, since those from ", first,
                " on would overflow");
    if (count > 0) note_id(first + count - 1, header);
    return at::arange(count, rows.options().dtype(at::kLong)) + first;
  }
  const at::Tensor given = checked_ids(*ids, 0, {"x", rows});
  TORCH_CHECK(ids->dim() == 1 && given.numel() == count,
              "ids must have one entry for each row of x (shape [", count, "]), got ",
              ids->sizes());
  if (count == 0) return given.clone();
  const at::Tensor sorted = std::get<0>(given.sort());
  const at::Tensor repeated = sorted.slice(0, 1).masked_select(sorted.diff().eq(0));
  TORCH_CHECK(repeated.numel() == 0, "ids must be distinct, got ", repeated[0].item<int64_t>(),
              " twice");
  const auto highest = sorted[-1].item<int64_t>();
  TORCH_CHECK(highest < kLargest<int64_t>, "ids must be below 2^63 - 1, got ", highest);
  note_id(highest, header);
  header.has_given_ids = 1;
  return given.clone();
}

Assignment::Assignment(Kind kind, const at::Tensor& rows, const at::Tensor& centroids) {
  const auto [distances, indices] = search_rows(rows, centroids, 1, kind.list_metric());
  lists = indices.view(-1);
  errors = distances.view(-1);
}

at::Tensor errors_of(const Index& index, const at::Tensor& rows, const at::Tensor& lists) {
  const std::string_view metric = index.kind.metric == Metric::Cosine ? "cosine" : "sqeuclidean";
  return call_pair_distance(rows, index.centroids(), lists.dim() == 1 ? lists.unsqueeze(1) : lists,
                            metric, 2)
      .view(-1);
}

at::Tensor with_radii(Kind kind, const at::Tensor& spans, const at::Tensor& lists,
                      const at::Tensor& errors) {
  if (kind.metric != Metric::InnerProduct) return spans;
  at::Tensor wider = spans.clone();
  // The bits of floats that are not negative are in the order of their values.
  wider[3].scatter_reduce_(0, lists, errors.sqrt().view(at::kInt).to(at::kLong), "amax");
  return wider;
}

at::Tensor residual_parts(Kind kind, const at::Tensor& rows, const at::Tensor& centroids,
                          int64_t pq_dim) {
  const at::Tensor differences =
      residuals(kind, rows, centroids, Assignment(kind, rows, centroids).lists);
  return cut_into_parts(differences.nan_to_num(), pq_dim);
}

Entries encode(const Index& index, const at::Tensor& rows, const at::Tensor& ids,
               const at::Tensor& lists) {
  const int64_t count = rows.size(0);
  const at::TensorOptions words = index.codes.options();
  Entries entries = {lists, ids, {}, at::zeros({index.kind.factors(), count}, words)};
  if (index.kind.storage == Storage::Float32) {
    entries.codes = rows.view(at::kInt);
    if (index.kind.metric == Metric::Cosine) {
      entries.factor_bits[0].copy_(inverse_norms_of(rows).view(at::kInt));
    }
    if (index.spills()) {
      const at::Tensor both = at::stack({lists, second_lists(index, rows, lists)}).to(at::kInt);
      entries.factor_bits = at::cat({entries.factor_bits, both});
    }
    return entries;
  }
  entries.codes = at::zeros({count, index.codes.size(1)}, words);
  const int64_t run = ceil_div(kRunValues, index.width());
  for (int64_t first = 0; first < count; first += run) {
    const auto part = [&](const at::Tensor& all, int64_t dim = 0) {
      return all.slice(dim, first, first + run);
    };
    compress(index, part(rows),
             {part(entries.lists), {}, part(entries.codes), part(entries.factor_bits, 1)});
  }
  if (index.keeps_originals()) {
    entries.factor_bits = at::cat({entries.factor_bits, rows.view(at::kInt).t()});
  }
  return entries;
}

}  // namespace torch_knn::ivf
