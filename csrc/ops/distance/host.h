#pragma once

// The part of the distance operators that both back ends share. A Backend has static
// measure(pairs, distances), where distances is a tensor, and
// differentiate(gradients, options).

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <algorithm>

#include "ops/distance/distance.h"
#include "support/batch_layout.h"

namespace torch_knn {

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

template <class Backend>
struct DistanceHost {
  static at::Tensor forward(const at::Tensor& query, const at::Tensor& corpus,
                            const OptionalTensor& indices, std::string_view metric_name, double p) {
    const c10::SymDimVector shape = check_pairs(query, corpus, indices, {});
    const Metric metric = check_operands({"query", query}, {"corpus", corpus}, metric_name, p);
    at::Tensor distances = at::empty_symint(shape, distance_options(query));
    if (distances.numel() == 0) return distances;
    const c10::DeviceGuard guard(query.device());
    PairInputs inputs(query, corpus, indices, distances.sizes(), metric);
    // Given pairs may touch few of the rows.
    if (!indices && metric == Metric::Cosine) add_inverse_norms(inputs.query, inputs.corpus);
    visit_dtype(query, [&]<class T>(T) { Backend::measure(inputs.pairs<T>(), distances); });
    return distances;
  }

  static TensorPair backward(const at::Tensor& upstream, const at::Tensor& query,
                             const at::Tensor& corpus, const OptionalTensor& indices,
                             const at::Tensor& distances, std::string_view metric_name, double p,
                             int64_t sides) {
    check_pairs(query, corpus, indices, {{"upstream", upstream}, {"distances", distances}});
    const Metric metric = check_operands({"query", query}, {"corpus", corpus}, metric_name, p);
    const c10::DeviceGuard guard(query.device());
    const Wanted wanted = parse_wanted(sides, query, corpus);
    const auto zeros_for = [&](const at::Tensor& input, size_t result) {
      return fills_result(wanted, result) ? at::zeros(input.sizes(), distance_options(input))
                                          : at::empty({0}, distance_options(input));
    };
    const at::Tensor query_gradient = zeros_for(query, 0);
    const at::Tensor corpus_gradient = zeros_for(corpus, 1);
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
      Backend::differentiate(PairGradients<T>{inputs.pairs<T>(), dense_upstream.const_data_ptr<T>(),
                                              uniform ? 0 : 1, dense_distances.const_data_ptr<T>(),
                                              first, wanted == Wanted::Sum ? first : second},
                             distance_options(query));
    });
    return {query_gradient, corpus_gradient};
  }

  static void register_in(torch::Library& library) {
    library.impl("_neighbor_distance", TORCH_FN(forward));
    library.impl("_neighbor_distance_backward", TORCH_FN(backward));
  }
};

}  // namespace torch_knn
