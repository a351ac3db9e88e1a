#include "ops/softmin/softmin.h"

#include "support/dispatch.h"
#include "support/folded_batch.h"

namespace torch_knn {
namespace {

template <OperatorName kName, class Result, class... Rest>
Result call_with(const SoftminCall& call, const Rest&... rest) {
  return std::apply(
      [&](const auto&... labels) {
        const auto& [query, corpus, bias, temperature] = call.inputs;
        return call_operator<kName, Result>(query, corpus, bias, temperature, call.metric,
                                            labels..., call.same_group, call.exclude_diagonal,
                                            rest...);
      },
      call.labels);
}

// Returns the batch shape of the result.
c10::SymDimVector check_softmin(const SoftminCall& call) {
  const auto& [query, corpus, bias, temperature] = call.inputs;
  c10::SymDimVector batch = call.request().check();
  batch.resize(batch.size() - 2);
  check_temperature(temperature, query);
  if (!bias.defined()) return batch;
  check_same_device({"bias", bias}, {"query", query});
  TORCH_CHECK(bias.is_floating_point(), "bias must be of a floating-point dtype, got ",
              bias.scalar_type());
  TORCH_CHECK(bias.dim() >= 1 &&
                  bias.sym_size(-1).sym_eq(corpus.sym_size(-2)).expect_true(__FILE__, __LINE__),
              "bias must have one entry for each of the ", corpus.sym_size(-2),
              " rows of corpus, got shape ", bias.sym_sizes());
  TORCH_CHECK(!call.labels[0] || bias.dim() == 1,
              "bias must have shape [rows] when corpus_ptr is given, got ", bias.sym_sizes());
  return broadcast_batch({"bias", bias.unsqueeze(-1)}, batch, "query and corpus");
}

// What is broadcast gets copied. That is done in the working dtype, so that the items' gradients
// are added before they are rounded.
at::Tensor with_batch(const at::Tensor& rows, c10::SymDimVector batch) {
  const bool is_whole = TORCH_GUARD_OR_FALSE(
      c10::multiply_integers(batch_shape(rows)).sym_eq(c10::multiply_integers(batch)));
  batch.append({rows.sym_size(-2), rows.sym_size(-1)});
  return (is_whole ? rows : rows.to(distance_options(rows))).expand_symint(batch);
}

// Items that share a corpus and its bias become one, so that those are not copied.
at::Tensor softmin_of_batch(SoftminCall call, const c10::SymDimVector& batch) {
  auto& [query, corpus, bias, temperature] = call.inputs;
  const bool is_one = corpus.is_same(query);
  const c10::SymInt queries = query.sym_size(-2);
  const c10::SymDimVector corpus_batch =
      call.exclude_diagonal
          ? batch
          : broadcast_batch({"bias", bias.unsqueeze(-1)}, batch_shape(corpus), "corpus");
  corpus = with_batch(corpus, corpus_batch);
  const FoldedBatch folded(corpus, batch);
  query = folded.fold_queries(with_batch(query, batch));
  corpus = is_one ? query : folded.fold_rows(corpus);
  const auto of_corpus_rows = [&](const at::Tensor& values) {
    c10::SymDimVector shape = corpus_batch;
    shape.append({values.sym_size(-1), 1});
    return folded.fold_rows(values.unsqueeze(-1).expand_symint(shape)).squeeze(-1);
  };
  bias = of_corpus_rows(bias);
  for (size_t i = 0; i < call.labels.size(); ++i) {
    OptionalTensor& labels = call.labels[i];
    if (!labels) continue;
    labels = i % 2 == 0 ? folded.fold_queries(labels->unsqueeze(-1)).squeeze(-1)
                        : of_corpus_rows(*labels);
  }
  return folded.unfold(std::get<0>(call.forward()).unsqueeze(-1), queries).squeeze(-1);
}

at::Tensor softmin_composite(const at::Tensor& given_query, const at::Tensor& given_corpus,
                             const at::Tensor& given_temperature, std::string_view metric,
                             const OptionalTensor& given_bias, const OptionalTensor& query_ptr,
                             const OptionalTensor& corpus_ptr, const OptionalTensor& query_mask,
                             const OptionalTensor& corpus_mask, const OptionalTensor& query_group,
                             const OptionalTensor& corpus_group, bool same_group,
                             bool exclude_diagonal) {
  parse_softmin_metric(metric);
  SoftminCall call = {
      {given_query, given_corpus, given_bias.value_or(at::Tensor()), given_temperature},
      std::string(metric),
      {query_ptr, corpus_ptr, query_mask, corpus_mask, query_group, corpus_group},
      same_group,
      exclude_diagonal};
  const c10::SymDimVector batch = check_softmin(call);
  const Operands operands({"query", given_query}, {"corpus", given_corpus}, metric, 2);
  const at::TensorOptions working = distance_options(operands.query);
  auto& [query, corpus, bias, temperature] = call.inputs;
  query = operands.query;
  corpus = operands.corpus;
  bias = given_bias ? bias.to(working) : at::zeros_symint({corpus.sym_size(-2)}, working);
  temperature = temperature.to(working.dtype().toScalarType()).reshape({});
  return batch.empty() ? std::get<0>(call.forward()) : softmin_of_batch(call, batch);
}

}  // namespace

SearchRequest SoftminCall::request() const {
  return {{SearchSide::kQuery, inputs[kQueryInput], labels[0], labels[2], labels[4]},
          {SearchSide::kCorpus, inputs[kCorpusInput], labels[1], labels[3], labels[5]},
          /*k=*/1,
          parse_softmin_metric(metric),
          same_group,
          /*largest=*/false,
          exclude_diagonal};
}

TensorPair SoftminCall::forward() const { return call_with<"_softmin", TensorPair>(*this); }

SoftminGradients SoftminCall::backward(const at::Tensor& upstream, const at::Tensor& states,
                                       int64_t wanted) const {
  return call_with<"_softmin_backward", SoftminGradients>(*this, upstream, states, wanted);
}

Metric parse_softmin_metric(std::string_view name) {
  TORCH_CHECK(name == "sqeuclidean" || name == "euclidean" || name == "l2" || name == "cosine" ||
                  name == "inner_product",
              "metric must be one of sqeuclidean, euclidean, l2, cosine, inner_product, got '",
              name, "'");
  return parse_metric(name, 2);
}

void check_temperature(const at::Tensor& temperature, const at::Tensor& query) {
  check_dense({"temperature", temperature});
  TORCH_CHECK(!temperature.is_complex() && temperature.scalar_type() != at::kBool,
              "temperature must be real, got ", temperature.scalar_type());
  TORCH_CHECK(TORCH_GUARD_OR_FALSE(temperature.sym_numel().sym_eq(1)),
              "temperature must be a single number, got shape ", temperature.sym_sizes());
  // As elsewhere in PyTorch, a scalar may stay on the CPU.
  if (temperature.dim() > 0 || !temperature.is_cpu()) {
    check_same_device({"temperature", temperature}, {"query", query});
  }
}

at::Tensor softmin(const at::Tensor& query, const at::Tensor& corpus, const at::Tensor& temperature,
                   std::string_view metric, const OptionalTensor& bias,
                   const OptionalTensor& query_ptr, const OptionalTensor& corpus_ptr,
                   const OptionalTensor& query_mask, const OptionalTensor& corpus_mask,
                   const OptionalTensor& query_group, const OptionalTensor& corpus_group,
                   bool same_group, bool exclude_diagonal) {
  return call_operator<"softmin">(query, corpus, temperature, metric, bias, query_ptr, corpus_ptr,
                                  query_mask, corpus_mask, query_group, corpus_group, same_group,
                                  exclude_diagonal);
}

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_composite<&softmin_composite>(
      library,
      "softmin(Tensor query, Tensor corpus, Tensor temperature, str metric='sqeuclidean', "
      "Tensor? bias=None, Tensor? query_ptr=None, Tensor? corpus_ptr=None, "
      "Tensor? query_mask=None, Tensor? corpus_mask=None, Tensor? query_group=None, "
      "Tensor? corpus_group=None, bool same_group=False, bool exclude_diagonal=False) -> Tensor");
}

}  // namespace torch_knn
