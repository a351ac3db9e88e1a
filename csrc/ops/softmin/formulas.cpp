#include "ops/softmin/formulas.h"

#include "support/dispatch.h"

namespace torch_knn {
namespace {

// Each row's item, and its offset within that.
TensorPair places_of(const SearchSide& side) {
  const at::Tensor rows = at::arange(side.rows.sym_size(-2), side.rows.options().dtype(at::kLong));
  if (!side.ptr.defined()) return {at::zeros_like(rows), rows};
  const at::Tensor ptr = side.ptr.to(at::kLong).contiguous();
  const at::Tensor items = at::searchsorted(ptr, rows, false, /*right=*/true) - 1;
  return {items, rows - ptr.index_select(0, items.clamp_min(0))};
}

// As Search::is_eligible, but for the queries' mask, and for queries in no item.
at::Tensor eligible_pairs(const SearchRequest& request) {
  const auto [query_items, query_offsets] = places_of(request.query);
  const auto [corpus_items, corpus_offsets] = places_of(request.corpus);
  at::Tensor eligible = query_items.unsqueeze(-1).eq(corpus_items);
  if (request.exclude_self) eligible = eligible & query_offsets.unsqueeze(-1).ne(corpus_offsets);
  if (request.corpus.mask.defined()) eligible = eligible & request.corpus.mask.unsqueeze(-2);
  if (!request.query.group.defined()) return eligible;
  const at::Tensor groups = request.query.group.unsqueeze(-1);
  const at::Tensor are_equal = groups.eq(request.corpus.group.unsqueeze(-2)) & groups.ge(0);
  return eligible & (request.same_group ? are_equal : ~are_equal);
}

}  // namespace

SoftminFormulas::SoftminFormulas(const SoftminCall& call, const at::Tensor& states) : call_(call) {
  const auto& [query, corpus, bias, temperature] = call.inputs;
  const at::Tensor distances = call_pair_distance(query, corpus, {}, call.metric, 2);
  const at::Tensor costs = distances + bias.unsqueeze(-2);
  distances_ = distances.detach();
  of_distances_ =
      DistanceFormulas::of(query, corpus, {}, distances_, parse_softmin_metric(call.metric));
  is_alive_ = states.narrow(-1, 1, 1).ne(0);
  counts_ = eligible_pairs(call.request()) & is_alive_ & costs.isfinite();
  // A query without pairs keeps finite logits, so that no derivative becomes NaN.
  const at::Tensor logits = at::where(counts_, costs - states.narrow(-1, 0, 1), 0) / -temperature;
  log_weights_ = at::where(
      counts_, logits.masked_fill(~counts_ & is_alive_, -kInfinity<double>).log_softmax(-1), 0);
  weights_ = at::where(counts_, log_weights_.exp(), 0);
}

at::Tensor SoftminFormulas::cost_slopes(const Tensors& steps) const {
  const at::Tensor slopes = of_distances_->slope(steps[kQueryInput], steps[kCorpusInput]) +
                            steps[kBiasInput].unsqueeze(-2) +
                            log_weights_ * steps[kTemperatureInput];
  return at::where(counts_, slopes, 0);
}

at::Tensor SoftminFormulas::slope(const Tensors& steps) const {
  return (weights_ * cost_slopes(steps)).sum(-1);
}

Tensors SoftminFormulas::curvature(const at::Tensor& upstream, const Tensors& steps) const {
  const auto& [query, corpus, bias, temperature] = call_.inputs;
  const at::Tensor slopes = cost_slopes(steps);
  const at::Tensor of_costs = at::where(is_alive_, upstream.unsqueeze(-1), 0) * weights_;
  const at::Tensor changes =
      of_costs * ((weights_ * slopes).sum(-1, /*keepdim=*/true) - slopes) / temperature;
  const auto [query_turn, corpus_turn] =
      of_distances_->curvature(of_costs, steps[kQueryInput], steps[kCorpusInput]);
  const auto [of_query, of_corpus] = call_operator<"_neighbor_distance_backward", TensorPair>(
      changes, query, corpus, OptionalTensor(), distances_, call_.metric, 2.0,
      static_cast<int64_t>(Wanted::Both));
  return {of_query + query_turn, of_corpus + corpus_turn, changes.sum(-2),
          (changes * log_weights_).sum()};
}

}  // namespace torch_knn
