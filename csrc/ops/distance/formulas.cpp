#include "ops/distance/formulas.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>

#include "ops/gather/gather.h"

namespace torch_knn {
namespace {

at::Tensor dot(const at::Tensor& a, const at::Tensor& b) {
  return (a * b).sum(-1, /*keepdim=*/true);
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

}  // namespace

PairFormulas::PairFormulas(const at::Tensor& query, const at::Tensor& corpus,
                           const at::Tensor& indices, const at::Tensor& distances, Metric metric)
    : metric_(metric), query_(query), corpus_(corpus), dead_(~distances.isfinite()) {
  if (metric == Metric::Euclidean) dead_ = dead_ | distances.eq(0);
  rows_ = flat_rows(corpus, at::where(dead_, 0, indices.to(at::kLong)));
}

TensorPair PairFormulas::per_pair(const at::Tensor& query, const at::Tensor& corpus) const {
  return {at::where(dead_.unsqueeze(-1), 0, query.unsqueeze(-2)),
          gather_rows(corpus, rows_, dead_, 0)};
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
    case Metric::Cosine: {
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
  const auto [q, x] = per_pair(query_, corpus_);
  if (metric_ == Metric::Euclidean) {
    const at::Tensor turn = Polar(q - x).turn(dq - dx);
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
