#include "ops/ivf/build.h"

#include <ATen/ops/zeros.h>

#include <cmath>

#include "ops/ivf/slots.h"
#include "ops/kmeans/lloyd.h"
#include "support/dispatch.h"
#include "support/tensors.h"

namespace torch_knn::ivf {
namespace {

// More rows or iterations than these leave recall as it is.
constexpr int64_t kRowsPerCentroid = 128;
constexpr int64_t kIterations = 10;

at::Tensor sample_for(const at::Tensor& rows, int64_t centroids, uint64_t key) {
  return draw_rows(rows, std::min(rows.size(0), kRowsPerCentroid * centroids), key);
}

at::Tensor blank_codebooks(Kind kind, int64_t width, int64_t pq_dim, at::Device device) {
  const bool is_used = kind.storage == Storage::Pq;
  return at::zeros({is_used ? pq_dim : 0, kCodewords, is_used ? ceil_div(width, pq_dim) : 0},
                   at::dtype(at::kFloat).device(device));
}

int64_t default_pq_dim(int64_t width) { return ceil_div(width, 4); }

Tensors empty_index(int64_t dim, std::string_view metric, std::string_view storage) {
  const EditGuard guard(at::kCPU);
  const Kind kind(metric, storage);
  check_count("dim", dim, 1);
  return Index::around(kind, at::zeros({0, dim}, at::kFloat),
                       blank_codebooks(kind, dim, default_pq_dim(dim), at::kCPU),
                       Header::of_empty(kind))
      .tensors();
}

Tensors build_index(const at::Tensor& x, std::optional<int64_t> n_lists, std::string_view metric,
                    std::string_view storage, const OptionalTensor& ids,
                    std::optional<int64_t> pq_dim, int64_t seed) {
  const EditGuard guard(x.device());
  const Kind kind(metric, storage);
  const at::Tensor rows = checked_rows(x);
  TORCH_CHECK(!n_lists || (*n_lists >= 1 && *n_lists <= rows.size(0)),
              "n_lists must be at least 1 and at most the rows of x (", rows.size(0), "), got ",
              n_lists.value_or(0));
  TORCH_CHECK(!pq_dim || kind.storage == Storage::Pq, "pq_dim needs storage 'pq', got '", storage,
              "'");
  TORCH_CHECK(!pq_dim || (*pq_dim >= 1 && *pq_dim <= rows.size(1)),
              "pq_dim must be at least 1 and at most the columns of x (", rows.size(1), "), got ",
              pq_dim.value_or(0));
  Header header = Header::of_empty(kind);
  header.asked_lists = n_lists.value_or(0);
  header.seed = seed;
  const at::Tensor row_ids = ids_for(rows, ids, 0, header.next_id);
  return build(kind, rows, row_ids, pq_dim.value_or(default_pq_dim(rows.size(1))), header)
      .tensors();
}

Tensors rebuild_from_stored_rows(const Index& index) {
  const Header header = index.read_header();
  const at::Tensor slots = index.slots_by_id();
  if (slots.numel() == 0) return dense_copies(index.tensors());
  const at::Tensor rows = index.decode(slots, index.lists_of(slots));
  const at::Tensor ids = index.slot_ids.index_select(0, slots);
  return build(index.kind, checked_rows(rows), ids, index.codebook_bits.size(0), header).tensors();
}

Tensors rebuild_index(at::TensorList tensors, std::string_view metric, std::string_view storage,
                      const OptionalTensor& x, const OptionalTensor& ids) {
  const Index index = Index::from(tensors, metric, storage);
  const EditGuard guard(index.codes.device());
  if (!x) {
    TORCH_CHECK(!ids, "ids needs x, got None");
    return rebuild_from_stored_rows(index);
  }
  check_same_device({"x", *x}, index.named());
  const at::Tensor rows = checked_rows(*x);
  index.check_width({"x", rows});
  Header header = index.read_header();
  const at::Tensor row_ids = ids_for(rows, ids, 0, header.next_id);
  return build(index.kind, rows, row_ids, index.codebook_bits.size(0), header).tensors();
}

}  // namespace

Index build(Kind kind, const at::Tensor& rows, const at::Tensor& ids, int64_t pq_dim,
            const Header& header) {
  const int64_t count = rows.size(0);
  TORCH_CHECK(count > 0, "x must have at least 1 row to train on, got shape ", rows.sizes());
  const int64_t n_lists =
      header.asked_lists > 0 ? std::min(header.asked_lists, count) : std::llround(std::sqrt(count));
  const auto key = [&](uint64_t use) { return derive_key(header.seed, use); };

  at::Tensor sample = sample_for(rows, n_lists, key(0));
  if (kind.metric == Metric::Cosine) sample = unit_rows(sample);
  const at::Tensor centroids = train_centroids(
      sample, {n_lists, kIterations, kind.list_metric(), key(1), /*evens_sizes=*/true});
  const at::Tensor codebooks = blank_codebooks(kind, rows.size(1), pq_dim, rows.device());
  if (kind.storage == Storage::Pq) {
    sample = residual_parts(kind, sample_for(rows, kCodewords, key(2)), centroids, pq_dim);
    const int64_t codewords = std::min(kCodewords, count);
    codebooks.slice(1, 0, codewords)
        .copy_(train_centroids(
            sample,
            {codewords, kIterations, {Metric::SqEuclidean, 0}, key(3), /*evens_sizes=*/false}));
  }
  sample.reset();
  const Index trained = Index::around(kind, centroids, codebooks, header);
  return lay_out(trained, encode(trained, rows, ids), header);
}

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  library.def("ivf_empty(int dim, str metric='euclidean', str storage='float32') -> Tensor[]",
              TORCH_FN(empty_index));
  define_eager<&build_index>(
      library,
      "ivf_build(Tensor x, int? n_lists=None, str metric='euclidean', str storage='float32', "
      "Tensor? ids=None, int? pq_dim=None, int seed=0) -> Tensor[]");
  define_eager<&rebuild_index>(
      library,
      "ivf_rebuild(Tensor[] index, str metric, str storage, Tensor? x=None, "
      "Tensor? ids=None) -> Tensor[]");
}

}  // namespace torch_knn::ivf
