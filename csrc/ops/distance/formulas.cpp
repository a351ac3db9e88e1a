#include "ops/distance/formulas.h"

#include "ops/gather/gather.h"

namespace torch_knn {
namespace {

at::Tensor dot(const at::Tensor& a, const at::Tensor& b) {
  return (a * b).sum(-1, /*keepdim=*/true);
}

// The padding serves rows of no columns.
at::Tensor largest_of(const at::Tensor& sizes) {
  return at::constant_pad_nd(sizes, {0, 1}).amax(-1, /*keepdim=*/true);
}

// Vectors as a direction and a length. A zero vector has neither, at any order of derivative.
struct Polar {
  at::Tensor inverse_length;
  at::Tensor unit;

  explicit Polar(const at::Tensor& vectors) {
    const at::Tensor square = dot(vectors, vectors);
    const at::Tensor nonzero = square.gt(0);
    inverse_length = at::where(nonzero, at::where(nonzero, square, 1).rsqrt(), 0);
    unit = vectors * inverse_length;
  }

  // How the direction changes when the vectors move by `step`.
  at::Tensor turn(const at::Tensor& step) const {
    return (step - unit * dot(unit, step)) * inverse_length;
  }
};

// The change in the gradient of 1 - cos with respect to `own`.
at::Tensor cosine_curvature(const Polar& own, const at::Tensor& own_step, const Polar& other,
                            const at::Tensor& other_step) {
  const at::Tensor own_turn = own.turn(own_step);
  const at::Tensor other_turn = other.turn(other_step);
  const at::Tensor cosine_change = dot(own_turn, other.unit) + dot(own.unit, other_turn);
  return own.inverse_length * (cosine_change * own.unit + dot(own.unit, other.unit) * own_turn -
                               other_turn + own.turn(other.unit) * dot(own.unit, own_step));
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
    return (sign_.abs() * ratio_.pow(p_ - 2) * step - slope * dot(slope, step)) * (p_ - 1) /
           length_;
  }

 private:
  double p_;
  at::Tensor sign_;
  at::Tensor length_;
  at::Tensor ratio_;
};

}  // namespace

PairFormulas::PairFormulas(const at::Tensor& query, const at::Tensor& corpus,
                           const OptionalTensor& indices, const at::Tensor& distances,
                           Metric metric)
    : metric_(metric),
      query_(query.to(distances.scalar_type())),
      corpus_(corpus.to(distances.scalar_type())),
      dead_(~distances.isfinite()) {
  if (metric.is_spatial() && metric != Metric::SqEuclidean) dead_ = dead_ | distances.eq(0);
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
      slopes = dot(Polar(q - x).unit, dq - dx);
      break;
    case Metric::SqEuclidean:
      slopes = 2 * dot(q - x, dq - dx);
      break;
    case Metric::InnerProduct:
      slopes = -(dot(dq, x) + dot(q, dx));
      break;
    case Metric::Manhattan:
      slopes = dot((q - x).sign(), dq - dx);
      break;
    case Metric::Chebyshev: {
      const at::Tensor size = (q - x).abs();
      slopes = dot((q - x).sign() * size.eq(largest_of(size)), dq - dx);
      break;
    }
    case Metric::Minkowski:
      slopes = dot(PowerNorm(q - x, metric_.parameter).gradient(), dq - dx);
      break;
    default: {
      const Polar own(q);
      const Polar other(x);
      slopes = -(dot(own.turn(dq), other.unit) + dot(own.unit, other.turn(dx)));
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
  return {cosine_curvature(own, dq, other, dx), cosine_curvature(other, dx, own, dq)};
}

TensorPair PairFormulas::curvature(const at::Tensor& upstream, const at::Tensor& query_step,
                                   const at::Tensor& corpus_step) const {
  const at::Tensor weights = at::where(dead_, 0, upstream).unsqueeze(-1);
  const auto [on_query, on_corpus] = pair_curvature(query_step, corpus_step);
  return {(weights * on_query).sum(-2).sum_to_size_symint(query_.sym_sizes()),
          scatter_rows(corpus_, rows_, weights * on_corpus)};
}

}  // namespace torch_knn
