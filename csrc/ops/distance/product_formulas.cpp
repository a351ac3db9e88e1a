#include "ops/distance/product_formulas.h"

#include "ops/distance/polar.h"

namespace torch_knn {
namespace {

at::Tensor wide_rows(const at::Tensor& rows, const at::Tensor& is_finite) {
  return at::where(is_finite, rows.to(at::kDouble), 0);
}

// For each side, the sum of weight * (own row - other row).
TensorPair pulls(const at::Tensor& weights, const at::Tensor& queries, const at::Tensor& rows) {
  return {queries * weights.sum(-1).unsqueeze(-1) - weights.matmul(rows),
          rows * weights.sum(-2).unsqueeze(-1) - weights.mT().matmul(queries)};
}

}  // namespace

bool ProductFormulas::serve(const OptionalTensor& indices, const at::Tensor& distances,
                            Metric metric) {
  return !indices && metric.is_product() && distances.scalar_type() == at::kFloat;
}

ProductFormulas::ProductFormulas(const at::Tensor& query, const at::Tensor& corpus,
                                 const at::Tensor& distances, Metric metric)
    : metric_(metric),
      query_is_finite_(query.isfinite().all(-1, /*keepdim=*/true)),
      corpus_is_finite_(corpus.isfinite().all(-1, /*keepdim=*/true)),
      query_(wide_rows(query, query_is_finite_)),
      corpus_(wide_rows(corpus, corpus_is_finite_)),
      dead_(dead_pairs(distances, metric)) {
  if (metric != Metric::Euclidean) return;
  // Measured again, so that it has a derivative.
  const at::Tensor lengths = call_pair_distance(query, corpus, {}, "euclidean", 2);
  inverse_lengths_ = at::where(dead_, 1, lengths.to(at::kDouble)).reciprocal();
}

at::Tensor ProductFormulas::stretches(const at::Tensor& dq, const at::Tensor& dx) const {
  return row_dot(query_, dq) + row_dot(corpus_, dx).mT() - query_.matmul(dx.mT()) -
         dq.matmul(corpus_.mT());
}

at::Tensor ProductFormulas::slope(const at::Tensor& query_step,
                                  const at::Tensor& corpus_step) const {
  const at::Tensor dq = wide_rows(query_step, query_is_finite_);
  const at::Tensor dx = wide_rows(corpus_step, corpus_is_finite_);
  at::Tensor slopes;
  if (metric_ == Metric::InnerProduct) {
    slopes = -(dq.matmul(corpus_.mT()) + query_.matmul(dx.mT()));
  } else if (metric_ == Metric::Cosine) {
    const Polar own(query_);
    const Polar other(corpus_);
    slopes = -(own.turn(dq).matmul(other.unit.mT()) + own.unit.matmul(other.turn(dx).mT()));
  } else if (metric_ == Metric::Euclidean) {
    slopes = stretches(dq, dx) * inverse_lengths_;
  } else {
    slopes = 2 * stretches(dq, dx);
  }
  return at::where(dead_, 0, slopes.to(at::kFloat));
}

TensorPair ProductFormulas::curvature(const at::Tensor& upstream, const at::Tensor& query_step,
                                      const at::Tensor& corpus_step) const {
  const at::Tensor dq = wide_rows(query_step, query_is_finite_);
  const at::Tensor dx = wide_rows(corpus_step, corpus_is_finite_);
  const at::Tensor weights = at::where(dead_, 0, upstream).to(at::kDouble);
  at::Tensor on_query;
  at::Tensor on_corpus;
  if (metric_ == Metric::InnerProduct) {
    on_query = -weights.matmul(dx);
    on_corpus = -weights.mT().matmul(dq);
  } else if (metric_ == Metric::Cosine) {
    const Polar own(query_);
    const Polar other(corpus_);
    on_query = own.cosine_curvature(dq, weights.matmul(other.unit), weights.matmul(other.turn(dx)));
    on_corpus = other.cosine_curvature(dx, weights.mT().matmul(own.unit),
                                       weights.mT().matmul(own.turn(dq)));
  } else if (metric_ == Metric::Euclidean) {
    const at::Tensor per_length = weights * inverse_lengths_;
    std::tie(on_query, on_corpus) = pulls(per_length, dq, dx);
    const auto [query_along, corpus_along] =
        pulls(per_length * stretches(dq, dx) * inverse_lengths_.square(), query_, corpus_);
    on_query = on_query - query_along;
    on_corpus = on_corpus - corpus_along;
  } else {
    std::tie(on_query, on_corpus) = pulls(2 * weights, dq, dx);
  }
  return {on_query.sum_to_size_symint(query_.sym_sizes()).to(at::kFloat),
          on_corpus.sum_to_size_symint(corpus_.sym_sizes()).to(at::kFloat)};
}

}  // namespace torch_knn
