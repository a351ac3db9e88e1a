// The private operators' checks, results and layout, which both back ends share.

#include "ops/softmin/back_ends.h"
#include "ops/softmin/softmin.h"
#include "support/dispatch.h"

namespace torch_knn {
namespace {

constexpr int64_t kStateValues = sizeof(SoftState<float>) / sizeof(float);

c10::SymDimVector row_shape(const at::Tensor& rows) {
  return c10::SymDimVector(rows.sym_sizes().slice(0, rows.dim() - 1));
}

void check_working(Named argument, const at::Tensor& query, c10::SymIntArrayRef shape) {
  const at::ScalarType dtype = distance_options(query).dtype().toScalarType();
  TORCH_CHECK(argument.tensor.scalar_type() == dtype && argument.tensor.sym_sizes() == shape,
              argument.name, " must be ", dtype, " of shape ", shape, ", got ",
              argument.tensor.scalar_type(), " of shape ", argument.tensor.sym_sizes());
}

// Checked inputs, laid out for kernels.
class SoftminInputs {
 public:
  explicit SoftminInputs(const SoftminCall& call)
      : request_(call.request()), temperature_(call.inputs[kTemperatureInput]) {
    const at::Tensor& query = request_.query.rows;
    const at::Tensor& corpus = request_.corpus.rows;
    request_.check();
    check_read_alike({"query", query}, {"corpus", corpus});
    TORCH_CHECK(batch_shape(query) == batch_shape(corpus),
                "corpus must have the batch dimensions of query (", batch_shape(query), "), got ",
                batch_shape(corpus));
    check_same_device({"bias", call.inputs[kBiasInput]}, {"query", query});
    check_working({"bias", call.inputs[kBiasInput]}, query, row_shape(corpus));
    check_temperature(temperature_, query);
    check_working({"temperature", temperature_}, query, {});
    if (temperature_.is_cpu()) {
      known_temperature_ = temperature_.item<double>();
      TORCH_CHECK(known_temperature_ > 0 && std::isfinite(known_temperature_),
                  "temperature must be positive and finite, got ", known_temperature_);
    }

    biases_ = call.inputs[kBiasInput].contiguous();
    rows_[0] = KernelRows(query, request_.metric);
    rows_[1] = corpus.is_same(query) ? rows_[0] : KernelRows(corpus, request_.metric);
    if (request_.metric == Metric::Cosine) add_inverse_norms(rows_[0], rows_[1]);
    for (const size_t i : {0, 1}) {
      const SearchSide& side = i == 0 ? request_.query : request_.corpus;
      masks_[i] = side.for_each_row(side.mask, at::kBool);
      groups_[i] = side.for_each_row(side.group, at::kLong);
    }
    layout_ = request_.query.ptr.defined()
                  ? request_.ragged_layout()
                  : BatchLayout::dense(query, corpus, query.sizes().slice(0, query.dim() - 2));
  }

  const SearchRequest& request() const { return request_; }

  bool has_pairs() const {
    const Items& items = layout_.items();
    return items.output.count > 0 && items.output.max_size > 0 && items.corpus.max_size > 0;
  }

  template <class T>
  Softmin<T> softmin() const {
    const auto labels = [&](size_t i) {
      return Labels{data_or_null<bool>(masks_[i]), data_or_null<int64_t>(groups_[i])};
    };
    return {{typed_rows<T>(rows_[0].values, rows_[0].norms),
             typed_rows<T>(rows_[1].values, rows_[1].norms), labels(0), labels(1), layout_.items(),
             /*k=*/0, request_.metric, request_.same_group, /*largest=*/false,
             request_.exclude_self, kInfinity<T>, nullptr, nullptr},
            biases_.const_data_ptr<T>(),
            {temperature_.is_cpu() ? nullptr : temperature_.const_data_ptr<T>(),
             static_cast<T>(known_temperature_)}};
  }

 private:
  SearchRequest request_;
  at::Tensor temperature_;
  double known_temperature_ = 0;
  at::Tensor biases_;
  std::array<KernelRows, 2> rows_;
  std::array<at::Tensor, 2> masks_;
  std::array<at::Tensor, 2> groups_;
  BatchLayout layout_;
};

TensorPair softmin_host(bool is_meta, const SoftminCall& call) {
  const at::Tensor& query = call.inputs[kQueryInput];
  check_rows({"query", query}, {"corpus", call.inputs[kCorpusInput]});
  c10::SymDimVector shape = row_shape(query);
  const at::Tensor results = at::empty_symint(shape, distance_options(query));
  shape.emplace_back(kStateValues);
  const at::Tensor states = at::empty_symint(shape, results.options());
  if (is_meta) return {results, states};
  const SoftminInputs inputs(call);
  if (results.numel() == 0) return {results, states};
  const at::Tensor query_ptr = inputs.request().query.unchecked_offsets();
  const at::Tensor corpus_ptr = inputs.request().corpus.unchecked_offsets();
  visit_dtype(query, [&]<class T>(T) {
    const Softmin<T> softmin = inputs.softmin<T>();
    SplitSums<T> sums(softmin, 0, results);
    if (inputs.has_pairs() && query.is_cpu()) {
      sums = softmin_on_cpu(softmin, results);
    } else if (inputs.has_pairs()) {
      on_cuda([&](auto device) { sums = softmin_on_cuda(softmin, results, device); });
    }
    parallel_for_teams(
        results, results.numel(), 32 * (sums.work.splits + 1),
        FinishSoftmin<T>{sums.work,
                         {data_or_null<int64_t>(query_ptr), data_or_null<int64_t>(corpus_ptr)},
                         results.mutable_data_ptr<T>(),
                         static_cast<SoftState<T>*>(states.mutable_data_ptr())});
  });
  return {results, states};
}

SoftminGradients softmin_backward_host(bool is_meta, const SoftminCall& call,
                                       const at::Tensor& upstream, const at::Tensor& states,
                                       int64_t wanted) {
  const at::Tensor& query = call.inputs[kQueryInput];
  check_rows({"query", query}, {"corpus", call.inputs[kCorpusInput]});
  check_count("wanted", wanted, 0, (1U << call.inputs.size()) - 1);
  const at::TensorOptions working = distance_options(query);
  std::array<at::Tensor, 4> gradients;
  for (size_t i = 0; i < gradients.size(); ++i) {
    gradients[i] = has_bit(wanted, i) ? at::empty_symint(call.inputs[i].sym_sizes(), working)
                                      : at::empty({0}, working);
  }
  if (is_meta) return std::tuple_cat(gradients);
  const SoftminInputs inputs(call);
  c10::SymDimVector shape = row_shape(query);
  for (const Named& argument : {Named{"upstream", upstream}, Named{"states", states}}) {
    check_same_device(argument, {"query", query});
    check_working(argument, query, shape);
    shape.emplace_back(kStateValues);
  }
  const auto target = [&](SoftminInput input) {
    return has_bit(wanted, input) ? gradients[input].zero_() : at::Tensor();
  };
  const SoftminTargets targets = {target(kQueryInput), target(kCorpusInput), target(kBiasInput)};
  const at::Tensor dense_upstream = upstream.contiguous();
  const at::Tensor dense_states = states.contiguous();
  visit_dtype(query, [&]<class T>(T) {
    const SoftminUpstream<T> work = {
        inputs.softmin<T>(), static_cast<const SoftState<T>*>(dense_states.const_data_ptr()),
        dense_upstream.const_data_ptr<T>()};
    if (has_bit(wanted, kTemperatureInput)) {
      parallel_reduce(query, upstream.numel(),
                      TemperatureGradient<T>{work.states, work.upstream,
                                             gradients[kTemperatureInput].mutable_data_ptr<T>()});
    }
    if (!inputs.has_pairs() || wanted % (1U << kTemperatureInput) == 0) return;
    if (query.is_cpu()) return differentiate_softmin_on_cpu(work, targets);
    on_cuda([&](auto device) { differentiate_softmin_on_cuda(work, targets, device); });
  });
  return std::tuple_cat(gradients);
}

// The kernels of an operator that takes a call, argument by argument, and then the Rest.
template <auto kHost, auto kAutograd, class... Rest>
struct SoftminKernels {
  static auto autograd(const at::Tensor& query, const at::Tensor& corpus, const at::Tensor& bias,
                       const at::Tensor& temperature, std::string_view metric,
                       const OptionalTensor& query_ptr, const OptionalTensor& corpus_ptr,
                       const OptionalTensor& query_mask, const OptionalTensor& corpus_mask,
                       const OptionalTensor& query_group, const OptionalTensor& corpus_group,
                       bool same_group, bool exclude_diagonal, Rest... rest) {
    return kAutograd({{query, corpus, bias, temperature},
                      std::string(metric),
                      {query_ptr, corpus_ptr, query_mask, corpus_mask, query_group, corpus_group},
                      same_group,
                      exclude_diagonal},
                     rest...);
  }

  static auto host(bool is_meta, const at::Tensor& query, const at::Tensor& corpus,
                   const at::Tensor& bias, const at::Tensor& temperature, std::string_view metric,
                   const OptionalTensor& query_ptr, const OptionalTensor& corpus_ptr,
                   const OptionalTensor& query_mask, const OptionalTensor& corpus_mask,
                   const OptionalTensor& query_group, const OptionalTensor& corpus_group,
                   bool same_group, bool exclude_diagonal, Rest... rest) {
    return kHost(is_meta,
                 {{query, corpus, bias, temperature},
                  std::string(metric),
                  {query_ptr, corpus_ptr, query_mask, corpus_mask, query_group, corpus_group},
                  same_group,
                  exclude_diagonal},
                 rest...);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  const std::string call =
      "Tensor query, Tensor corpus, Tensor bias, Tensor temperature, str metric, "
      "Tensor? query_ptr, Tensor? corpus_ptr, Tensor? query_mask, Tensor? corpus_mask, "
      "Tensor? query_group, Tensor? corpus_group, bool same_group, bool exclude_diagonal";
  using Forward = SoftminKernels<&softmin_host, &softmin_autograd>;
  define_operator<&Forward::host, &Forward::autograd>(library,
                                                      "_softmin(" + call + ") -> (Tensor, Tensor)");
  using Backward = SoftminKernels<&softmin_backward_host, &softmin_backward_autograd,
                                  const at::Tensor&, const at::Tensor&, int64_t>;
  define_operator<&Backward::host, &Backward::autograd>(
      library,
      "_softmin_backward(" + call +
          ", Tensor upstream, Tensor states, int wanted) -> (Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace torch_knn
