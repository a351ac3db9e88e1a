#include "ops/index/ivf/train.h"

#include <algorithm>
#include <cmath>

#include "ops/index/ivf/slots.h"
#include "ops/kmeans/lloyd.h"

namespace torch_knn::ivf {
namespace {

// More rows or iterations than these leave recall as it is.
constexpr int64_t kRowsPerCentroid = 128;
constexpr int64_t kIterations = 10;
constexpr int64_t kErrorSample = 1024;

at::Tensor sample_for(const at::Tensor& rows, int64_t centroids, uint64_t key) {
  return draw_rows(rows, std::min(rows.size(0), kRowsPerCentroid * centroids), key);
}

at::Tensor blank_codebooks(Kind kind, int64_t width, int64_t pq_dim, at::Device device) {
  const bool is_used = kind.storage == Storage::Pq;
  return at::zeros({is_used ? pq_dim : 0, kCodewords, is_used ? ceil_div(width, pq_dim) : 0},
                   at::dtype(at::kFloat).device(device));
}

}  // namespace

int64_t lists_for(const Header& header, int64_t rows) {
  return header.asked_lists > 0 ? std::min(header.asked_lists, rows)
                                : std::llround(std::sqrt(rows));
}

at::Tensor train_lists(Kind kind, const at::Tensor& rows, int64_t n_lists, int64_t seed) {
  at::Tensor sample = sample_for(rows, n_lists, derive_key(seed, 0));
  if (kind.metric == Metric::Cosine) sample = unit_rows(sample);
  return train_centroids(sample, {n_lists, kIterations, kind.list_metric(), derive_key(seed, 1),
                                  /*evens_sizes=*/true});
}

Index blank_index(Kind kind, int64_t width, int64_t pq_dim, const Header& header) {
  return Index::around(kind, at::zeros({0, width}, at::kFloat),
                       blank_codebooks(kind, width, pq_dim, at::kCPU))
      .with_header(header);
}

Index trained_index(Kind kind, const at::Tensor& rows, const at::Tensor& ids, int64_t pq_dim,
                    Header& header, bool keeps_originals) {
  const int64_t count = rows.size(0);
  TORCH_CHECK(count > 0, "x must have at least 1 row to train on, got shape ", rows.sizes());
  const at::Tensor centroids = train_lists(kind, rows, lists_for(header, count), header.seed);
  const at::Tensor codebooks = blank_codebooks(kind, rows.size(1), pq_dim, rows.device());
  if (kind.storage == Storage::Pq) {
    const at::Tensor parts = residual_parts(
        kind, sample_for(rows, kCodewords, derive_key(header.seed, 2)), centroids, pq_dim);
    const int64_t codewords = std::min(kCodewords, count);
    const Clustering clustering = {codewords,
                                   kIterations,
                                   {Metric::SqEuclidean, 0},
                                   derive_key(header.seed, 3),
                                   /*evens_sizes=*/false};
    codebooks.slice(1, 0, codewords).copy_(train_centroids(parts, clustering));
  }
  Index index = Index::around(kind, centroids, codebooks);
  if (keeps_originals) {
    index.factor_bits = index.factor_bits.new_empty({kind.factors() + rows.size(1), 0});
  }
  const Assignment assignment(kind, rows, centroids);
  index.lists = with_radii(kind, index.lists, assignment.lists, assignment.errors);
  index = lay_out(index, encode(index, rows, ids, assignment.lists));
  header.size = header.used = count;
  note_fit(assignment.errors, index.lists[1], header);
  return index;
}

Index retrained(const Index& index, const at::Tensor& slots, const at::Tensor& rows,
                const at::Tensor& ids, Header header) {
  at::Tensor all_rows = index.rows_in(slots);
  at::Tensor all_ids = index.slot_ids.index_select(0, slots);
  if (rows.defined()) {
    all_rows = slots.numel() > 0 ? at::cat({all_rows, rows}) : rows;
    all_ids = at::cat({all_ids, ids});
  }
  const bool keeps_originals = index.kind.storage == Storage::Pq &&
                               all_ids.numel() < kLeastCodebookRows &&
                               (rows.defined() || index.keeps_originals());
  const Index trained = trained_index(index.kind, all_rows, all_ids, index.codebook_bits.size(0),
                                      header, keeps_originals);
  return calibrated(trained, header);
}

double crowding_of(const at::Tensor& sizes) {
  const at::Tensor own = sizes.cpu();
  const auto total = own.sum().item<double>();
  return own.square().sum().item<double>() * static_cast<double>(own.numel()) /
         std::max(total * total, 1.0);
}

void note_fit(const at::Tensor& errors, const at::Tensor& sizes, Header& header) {
  const int64_t count = std::min(errors.numel(), kErrorSample);
  const at::Tensor sample = draw_rows(errors.unsqueeze(1), count, header.seed).cpu();
  auto* values = sample.mutable_data_ptr<float>();
  float* high = values + count * 99 / 100;
  std::nth_element(values, high, values + count);
  header.usual_error = *high;
  header.crowding = crowding_of(sizes);
  header.trained_size = errors.numel();
  header.misfits = 0;
}

}  // namespace torch_knn::ivf
