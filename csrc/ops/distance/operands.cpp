#include "ops/distance/operands.h"

#include "kernels/common/distance/row_forms.h"
#include "kernels/cpu/distance/measure.h"
#include "kernels/cuda/distance/pairs.h"
#include "support/autograd_node.h"
#include "support/batch_layout.h"
#include "support/dispatch.h"
#include "support/parallel_for.h"

namespace torch_knn {
namespace {

// ATen's mean would not do: its order of summation depends on the batch.
at::Tensor centre_host(bool is_meta, const at::Tensor& given) {
  const Named named = {"rows", given};
  check_rows(named, named);
  check_read_alike(named, named);
  at::Tensor centred = at::empty_symint(given.sym_sizes(), distance_options(given));
  if (is_meta || centred.numel() == 0) return centred;
  const at::Tensor rows = given.contiguous();
  visit_dtype(rows, [&]<class T>(T) {
    const TypedRows<T> view = typed_rows<T>(rows);
    const Buffer<double> offsets(rows, view.rows);
    parallel_for(rows, view.rows, view.width, RowOffsets<T>{view, offsets.data()});
    parallel_for(rows, rows.numel(), 8,
                 CentreRows<T>{view, offsets.data(), centred.mutable_data_ptr<T>()});
  });
  return centred;
}

// Centring is linear, and its own transpose.
at::Tensor centre_autograd(const at::Tensor& rows) {
  at::Tensor centred = below_autograd([&] { return call_operator<"_centre_rows">(rows); });
  const auto again = [](const Derivative::Context& /*context*/, const Tensors& steps,
                        const auto&...) {
    return Tensors{call_operator<"_centre_rows">(steps[0])};
  };
  attach_derivative({"CentreRowsBackward", again, again}, {{rows}, {}, {}}, {centred});
  return centred;
}

void check_bool(Named rows, std::string_view metric) {
  TORCH_CHECK(rows.tensor.scalar_type() == at::kBool, rows.name, " must be bool for the metric ",
              metric, ", got ", rows.tensor.scalar_type());
}

}  // namespace

Operands::Operands(Named given_query, Named given_corpus, std::string_view given_metric, double p)
    : query(given_query.tensor), corpus(given_corpus.tensor), metric(given_metric) {
  const Metric parsed = parse_metric(metric, p);
  if (parsed.is_binary()) {
    check_operands(given_query, given_corpus, metric, p);
    return;
  }
  const at::ScalarType dtype = working_dtype(given_query, given_corpus);
  const auto convert = [&](const at::Tensor& rows) {
    const at::Tensor read = readable(rows, dtype);
    return parsed == Metric::Correlation ? call_operator<"_centre_rows">(read) : read;
  };
  const bool is_one = corpus.is_same(query);
  query = convert(query);
  corpus = is_one ? query : convert(corpus);
  if (parsed == Metric::Correlation) metric = "cosine";
}

void check_read_alike(Named query, Named corpus) {
  const auto is_read_as_float = [](Named rows) {
    return rows.tensor.scalar_type() == at::kFloat || is_narrow(rows.tensor);
  };
  if (!is_read_as_float(query) || !is_read_as_float(corpus)) check_working_dtype(query, corpus);
}

Metric check_operands(Named query, Named corpus, std::string_view metric, double p) {
  Metric parsed = parse_metric(metric, p);
  TORCH_CHECK(parsed != Metric::Correlation,
              "metric must be cosine once the rows are centred, got correlation");
  if (!parsed.is_binary()) {
    check_read_alike(query, corpus);
    return parsed;
  }
  check_bool(query, metric);
  check_bool(corpus, metric);
  // Only kernels read it, and they have real sizes.
  const int64_t bits =
      query.tensor.dim() > 0 ? query.tensor.sym_size(-1).maybe_as_int().value_or(0) : 0;
  parsed.parameter = static_cast<double>(bits);
  return parsed;
}

at::TensorOptions distance_options(const at::Tensor& operand) {
  return operand.options().dtype(operand.scalar_type() == at::kDouble ? at::kDouble : at::kFloat);
}

KernelRows::KernelRows(const at::Tensor& operand, Metric metric) : values(operand.contiguous()) {
  if (!metric.is_binary()) return;
  const at::Tensor bits = values;
  const int64_t words = word_count(bits.size(-1));
  norms = at::empty(bits.sizes().slice(0, bits.dim() - 1), distance_options(bits));
  values = at::empty({norms.numel(), words}, norms.options());
  parallel_for(bits, values.numel(), kWordBits,
               PackBits{static_cast<const uint8_t*>(bits.const_data_ptr()), bits.size(-1), words,
                        values.mutable_data_ptr<float>()});
  parallel_for(bits, norms.numel(), words,
               CountOnes{values.const_data_ptr<float>(), words, norms.mutable_data_ptr<float>()});
  values = values.unflatten(0, norms.sizes());
}

at::Tensor inverse_norms_of(const at::Tensor& rows) {
  at::Tensor norms = at::empty(rows.sizes().slice(0, rows.dim() - 1), distance_options(rows));
  visit_dtype(rows, [&]<class T>(T) {
    const TypedRows<T> view = typed_rows<T>(rows);
    T* values = norms.mutable_data_ptr<T>();
    if (!rows.is_cpu()) {
      return on_cuda(
          [&](auto device) { cuda::launch_inverse_norms(view, values, nullptr, device); });
    }
    parallel_rows(view.rows, view.width, [&](Span span) {
      cpu::RowReader<T> reader(view, instruction_set());
      for (int64_t row = span.begin; row < span.begin + span.size; ++row) {
        values[row] = cpu::inverse_norm(reader[row].values, view.width);
      }
    });
  });
  return norms;
}

void add_inverse_norms(KernelRows& query, KernelRows& corpus) {
  query.norms = inverse_norms_of(query.values);
  corpus.norms =
      corpus.values.is_same(query.values) ? query.norms : inverse_norms_of(corpus.values);
}

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_operator<&centre_host, &centre_autograd>(library, "_centre_rows(Tensor rows) -> Tensor");
}

}  // namespace torch_knn
