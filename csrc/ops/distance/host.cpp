// The private operators' checks, results and layout, which both back ends share.

#include <algorithm>

#include "ops/distance/back_ends.h"
#include "ops/distance/distance.h"
#include "support/batch_layout.h"
#include "support/dispatch.h"
#include "support/huge_pages.h"

namespace torch_knn {
namespace {

// Checked inputs, laid out for kernels.
struct PairInputs {
  KernelRows query;
  KernelRows corpus;
  at::Tensor indices;
  BatchLayout layout;
  Metric metric;

  PairInputs(const at::Tensor& given_query, const at::Tensor& given_corpus,
             const OptionalTensor& given_indices, at::IntArrayRef shape, Metric metric)
      : query(given_query, metric),
        corpus(given_corpus.is_same(given_query) ? query : KernelRows(given_corpus, metric)),
        layout(BatchLayout::dense(given_query, given_corpus, shape.slice(0, shape.size() - 2))),
        metric(metric) {
    if (!given_indices) return;
    indices = given_indices->to(at::kLong).expand(shape).contiguous();
    if (indices.is_cpu()) check_index_range({"indices", indices}, given_corpus.size(-2));
  }

  template <class T>
  Pairs<T> pairs() const {
    return {typed_rows<T>(query.values, query.norms),
            typed_rows<T>(corpus.values, corpus.norms),
            layout.items(),
            data_or_null<int64_t>(indices),
            indices.defined() ? indices.size(-1) : corpus.values.size(-2),
            metric};
  }
};

at::Tensor pair_distance_host(bool is_meta, const at::Tensor& query, const at::Tensor& corpus,
                              const OptionalTensor& indices, std::string_view metric_name,
                              double p) {
  const c10::SymDimVector shape = check_pairs(query, corpus, indices, {});
  const Metric metric = check_operands({"query", query}, {"corpus", corpus}, metric_name, p);
  at::Tensor distances = at::empty_symint(shape, distance_options(query));
  if (is_meta || distances.numel() == 0) return distances;
  PairInputs inputs(query, corpus, indices, distances.sizes(), metric);
  // Given pairs may touch few of the rows.
  if (!indices && metric == Metric::Cosine) add_inverse_norms(inputs.query, inputs.corpus);
  visit_dtype(query, [&]<class T>(T) {
    T* values = with_huge_pages(distances).mutable_data_ptr<T>();
    if (query.is_cpu()) return measure_on_cpu(inputs.pairs<T>(), values);
    on_cuda([&](auto device) { measure_on_cuda(inputs.pairs<T>(), values, device); });
  });
  return distances;
}

TensorPair pair_gradients_host(bool is_meta, const at::Tensor& upstream, const at::Tensor& query,
                               const at::Tensor& corpus, const OptionalTensor& indices,
                               const at::Tensor& distances, std::string_view metric_name, double p,
                               int64_t sides) {
  // Comparing traced sizes would add guards.
  if (!is_meta) {
    check_pairs(query, corpus, indices, {{"upstream", upstream}, {"distances", distances}});
  }
  const Metric metric = check_operands({"query", query}, {"corpus", corpus}, metric_name, p);
  const Wanted wanted = parse_wanted(sides, query, corpus);
  const auto gradient_of = [](const at::Tensor& input, bool is_wanted) {
    return is_wanted ? at::empty_symint(input.sym_sizes(), distance_options(input))
                     : at::empty({0}, distance_options(input));
  };
  const at::Tensor query_gradient = gradient_of(query, fills_result(wanted, 0));
  const at::Tensor corpus_gradient = gradient_of(corpus, fills_result(wanted, 1));
  if (is_meta) return {query_gradient, corpus_gradient};
  query_gradient.zero_();
  corpus_gradient.zero_();
  if (distances.numel() == 0 || corpus.numel() == 0) return {query_gradient, corpus_gradient};

  PairInputs inputs(query, corpus, indices, distances.sizes(), metric);
  if (metric == Metric::Cosine) add_inverse_norms(inputs.query, inputs.corpus);
  const bool uniform =
      std::ranges::all_of(upstream.strides(), [](int64_t step) { return step == 0; });
  const at::Tensor dense_upstream = uniform ? upstream : upstream.contiguous();
  const at::Tensor dense_distances = distances.contiguous();
  visit_dtype(query, [&]<class T>(T) {
    T* first = fills_result(wanted, 0) ? query_gradient.mutable_data_ptr<T>() : nullptr;
    T* second = fills_result(wanted, 1) ? corpus_gradient.mutable_data_ptr<T>() : nullptr;
    const PairGradients<T> work = {inputs.pairs<T>(),
                                   dense_upstream.const_data_ptr<T>(),
                                   uniform ? 0 : 1,
                                   dense_distances.const_data_ptr<T>(),
                                   first,
                                   wanted == Wanted::Sum ? first : second};
    if (query.is_cpu()) return differentiate_on_cpu(work);
    on_cuda([&](auto device) { differentiate_on_cuda(work, device); });
  });
  return {query_gradient, corpus_gradient};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_operator<&pair_distance_host, &pair_distance_autograd>(
      library,
      "_neighbor_distance(Tensor query, Tensor corpus, Tensor? indices, str metric, float p) "
      "-> Tensor");
  define_operator<&pair_gradients_host, &pair_gradients_autograd>(
      library,
      "_neighbor_distance_backward(Tensor upstream, Tensor query, Tensor corpus, "
      "Tensor? indices, Tensor distances, str metric, float p, int wanted) -> (Tensor, Tensor)");
}

}  // namespace torch_knn
