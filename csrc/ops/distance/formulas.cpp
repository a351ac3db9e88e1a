#include "ops/distance/formulas.h"

#include "ops/distance/polar.h"
#include "ops/distance/product_formulas.h"
#include "ops/gather/gather.h"

namespace torch_knn {
namespace {

// The padding serves rows of no columns.
at::Tensor largest_of(const at::Tensor& sizes) {
  return at::constant_pad_nd(sizes, {0, 1}).amax(-1, /*keepdim=*/true);
}

// The derivatives of Minkowski's length of a difference. A column of 0 has none.
class PowerNorm {
 public:
  PowerNorm(const at::Tensor& difference, double p) : p_(p), sign_(difference.sign()) {
    const at::Tensor is_zero = difference.eq(0);
    const at::Tensor is_singular = is_zero.all(-1, /*keepdim=*/true);
    const at::Tensor size = difference.abs();
    const at::Tensor largest = largest_of(size).detach().masked_fill(is_singular, 1);
    const at::Tensor powers =
        (size / largest).masked_fill(is_zero, 1).pow(p).masked_fill(is_zero, 0);
    length_ = largest * powers.sum(-1, /*keepdim=*/true).masked_fill(is_singular, 1).pow(1 / p);
    ratio_ = (size / length_).masked_fill(is_zero, 1);
  }

  at::Tensor gradient() const { return sign_ * ratio_.pow(p_ - 1); }

  // How the gradient changes when the difference moves by `step`.
  at::Tensor turn(const at::Tensor& step) const {
    const at::Tensor slope = gradient();
    return (sign_.abs() * ratio_.pow(p_ - 2) * step - slope * row_dot(slope, step)) * (p_ - 1) /
           length_;
  }

 private:
  double p_;
  at::Tensor sign_;
  at::Tensor length_;
  at::Tensor ratio_;
};

// For any pairs and any metric, from the two rows of each pair.
class PairFormulas : public DistanceFormulas {
 public:
  PairFormulas(const at::Tensor& query, const at::Tensor& corpus, const OptionalTensor& indices,
               const at::Tensor& distances, Metric metric);

  at::Tensor slope(const at::Tensor& query_step, const at::Tensor& corpus_step) const override;

  TensorPair curvature(const at::Tensor& upstream, const at::Tensor& query_step,
                       const at::Tensor& corpus_step) const override;

 private:
  // A row for each pair, as [..., n, k, d]. Rows of dead pairs are zero.
  TensorPair per_pair(const at::Tensor& query, const at::Tensor& corpus) const;

  TensorPair pair_curvature(const at::Tensor& query_step, const at::Tensor& corpus_step) const;

  Metric metric_;
  at::Tensor query_;
  at::Tensor corpus_;
  at::Tensor rows_;
  at::Tensor dead_;
};

PairFormulas::PairFormulas(const at::Tensor& query, const at::Tensor& corpus,
                           const OptionalTensor& indices, const at::Tensor& distances,
                           Metric metric)
    : metric_(metric),
      query_(query.to(distances.scalar_type())),
      corpus_(corpus.to(distances.scalar_type())),
      dead_(dead_pairs(distances, metric)) {
  const at::Tensor columns =
      indices ? indices->to(at::kLong)
              : at::arange(corpus.sym_size(-2), corpus.options().dtype(at::kLong));
  rows_ = flat_rows(corpus, at::where(dead_, 0, columns));
}

TensorPair PairFormulas::per_pair(const at::Tensor& query, const at::Tensor& corpus) const {
  return {at::where(dead_.unsqueeze(-1), 0, query.to(query_.scalar_type()).unsqueeze(-2)),
          gather_rows(corpus.to(corpus_.scalar_type()), rows_, dead_, 0)};
}

at::Tensor PairFormulas::slope(const at::Tensor& query_step, const at::Tensor& corpus_step) const {
  const auto [q, x] = per_pair(query_, corpus_);
  const auto [dq, dx] = per_pair(query_step, corpus_step);
  at::Tensor slopes;
  switch (metric_) {
    case Metric::Euclidean:
      slopes = row_dot(Polar(q - x).unit, dq - dx);
      break;
    case Metric::SqEuclidean:
      slopes = 2 * row_dot(q - x, dq - dx);
      break;
    case Metric::InnerProduct:
      slopes = -(row_dot(dq, x) + row_dot(q, dx));
      break;
    case Metric::Manhattan:
      slopes = row_dot((q - x).sign(), dq - dx);
      break;
    case Metric::Chebyshev: {
      const at::Tensor size = (q - x).abs();
      slopes = row_dot((q - x).sign() * size.eq(largest_of(size)), dq - dx);
      break;
    }
    case Metric::Minkowski:
      slopes = row_dot(PowerNorm(q - x, metric_.parameter).gradient(), dq - dx);
      break;
    default: {
      const Polar own(q);
      const Polar other(x);
      slopes = -(row_dot(own.turn(dq), other.unit) + row_dot(own.unit, other.turn(dx)));
    }
  }
  return at::where(dead_, 0, slopes.squeeze(-1));
}

TensorPair PairFormulas::pair_curvature(const at::Tensor& query_step,
                                        const at::Tensor& corpus_step) const {
  const auto [dq, dx] = per_pair(query_step, corpus_step);
  if (metric_ == Metric::InnerProduct) return {-dx, -dq};
  if (metric_ == Metric::SqEuclidean) return {2 * (dq - dx), 2 * (dx - dq)};
  if (metric_ == Metric::Manhattan || metric_ == Metric::Chebyshev) return {0 * dq, 0 * dx};
  const auto [q, x] = per_pair(query_, corpus_);
  if (metric_ != Metric::Cosine) {
    const at::Tensor turn = metric_ == Metric::Euclidean
                                ? Polar(q - x).turn(dq - dx)
                                : PowerNorm(q - x, metric_.parameter).turn(dq - dx);
    return {turn, -turn};
  }
  const Polar own(q);
  const Polar other(x);
  return {own.cosine_curvature(dq, other.unit, other.turn(dx)),
          other.cosine_curvature(dx, own.unit, own.turn(dq))};
}

TensorPair PairFormulas::curvature(const at::Tensor& upstream, const at::Tensor& query_step,
                                   const at::Tensor& corpus_step) const {
  const at::Tensor weights = at::where(dead_, 0, upstream).unsqueeze(-1);
  const auto [on_query, on_corpus] = pair_curvature(query_step, corpus_step);
  return {(weights * on_query).sum(-2).sum_to_size_symint(query_.sym_sizes()),
          scatter_rows(corpus_, rows_, weights * on_corpus)};
}

}  // namespace

std::unique_ptr<DistanceFormulas> DistanceFormulas::of(const at::Tensor& query,
                                                       const at::Tensor& corpus,
                                                       const OptionalTensor& indices,
                                                       const at::Tensor& distances, Metric metric) {
  if (ProductFormulas::serve(indices, distances, metric)) {
    return std::make_unique<ProductFormulas>(query, corpus, distances, metric);
  }
  return std::make_unique<PairFormulas>(query, corpus, indices, distances, metric);
}

at::Tensor DistanceFormulas::dead_pairs(const at::Tensor& distances, Metric metric) {
  const at::Tensor dead = ~distances.isfinite();
  return metric.is_spatial() && metric != Metric::SqEuclidean ? dead | distances.eq(0) : dead;
}

}  // namespace torch_knn
