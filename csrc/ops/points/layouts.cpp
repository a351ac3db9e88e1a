// Conversions to and from the layouts of graph libraries.

#include "support/checks.h"
#include "support/dispatch.h"

namespace torch_knn {
namespace {

using OptionalSize = std::optional<c10::SymInt>;

// Edges synchronise anyway, so here no device need turn a mistake into padding.
at::Tensor checked_host(bool is_meta, const at::Tensor& indices, c10::SymInt corpus_size) {
  check_integer({"indices", indices});
  at::Tensor wide = at::empty_symint(indices.sym_sizes(), indices.options().dtype(at::kLong));
  if (is_meta) return wide;
  wide.copy_(indices);
  const at::Tensor faults = wide.masked_select(wide.lt(-1) | wide.ge(corpus_size.expect_int()));
  TORCH_CHECK(faults.numel() == 0,
              "indices must be -1 (padding) or below corpus_size, which in a batch defaults to the "
              "number of queries, got ",
              faults[0].item<int64_t>());
  return wide;
}

at::Tensor edges_of(const at::Tensor& indices, OptionalSize corpus_size) {
  check_dense({"indices", indices});
  check_integer({"indices", indices});
  TORCH_CHECK(indices.dim() >= 2, "indices must have shape [..., n, k], got ", indices.sym_sizes());
  if (corpus_size) {
    TORCH_SYM_CHECK(corpus_size->sym_ge(0), "corpus_size must be at least 0, got ", *corpus_size);
    check_count("corpus_size", corpus_size->maybe_as_int().value_or(0), 0);
  }
  const c10::SymInt items = c10::multiply_integers(batch_shape(indices));
  const c10::SymInt n = indices.sym_size(-2);
  const bool is_batched = indices.dim() > 2;
  // Without a batch, nothing need be assumed about the corpus.
  const c10::SymInt size = corpus_size.value_or(is_batched ? n : c10::SymInt(kLargest<int64_t>));
  const at::Tensor valid = call_operator<"_edge_indices">(indices, size)
                               .reshape_symint({items, n, indices.sym_size(-1)});
  const std::vector<at::Tensor> places = valid.ge(0).nonzero().unbind(1);
  const at::Tensor neighbors = valid.index({places[0], places[1], places[2]});
  if (!is_batched) return at::stack({neighbors, places[1]});
  return at::stack({neighbors + places[0] * size, places[1] + places[0] * n});
}

void check_batch(const at::Tensor& batch) {
  check_dense({"batch", batch});
  check_integer({"batch", batch});
  TORCH_CHECK(batch.dim() == 1, "batch must have shape [rows], got ", batch.sym_sizes());
}

at::Tensor offsets_host(bool is_meta, const at::Tensor& given, c10::SymInt batch_size) {
  check_batch(given);
  TORCH_SYM_CHECK(batch_size.sym_ge(0), "batch_size must be at least 0, got ", batch_size);
  check_count("batch_size", batch_size.maybe_as_int().value_or(0), 0);
  at::Tensor ptr = at::empty_symint({batch_size + 1}, given.options().dtype(at::kLong));
  if (is_meta) return ptr;
  const at::Tensor batch = given.to(at::kLong).contiguous();
  const at::Tensor previous = at::constant_pad_nd(batch, {1, 0}).slice(0, 0, batch.numel());
  const at::Tensor faults = (batch.lt(previous) | batch.ge(ptr.numel() - 1)).nonzero();
  if (faults.numel() > 0) {
    const auto row = faults[0].item<int64_t>();
    TORCH_CHECK(false, "batch must be sorted and within [0, ", batch_size, "), got ",
                batch[row].item<int64_t>(), " at position ", row);
  }
  return at::searchsorted(batch, at::arange(ptr.numel(), ptr.options()));
}

at::Tensor offsets_of(const at::Tensor& batch, OptionalSize batch_size) {
  check_batch(batch);
  if (!batch_size) {
    // A compiler can name the length of the result, but not a number that it derives from.
    batch_size =
        (at::constant_pad_nd(batch.to(at::kLong), {1, 0}, -1).max() + 2).item().toSymInt() - 1;
  }
  return call_operator<"_batch_to_ptr">(batch, *batch_size);
}

// Lets Python refuse bad values in code that is scripted or compiled. The result is a copy, so that
// no compiler drops the call.
at::Tensor unless_host(bool is_meta, const at::Tensor& values, const at::Tensor& is_bad,
                       std::string_view message) {
  if (is_meta) return at::empty_symint(values.sym_sizes(), values.options());
  if (const at::Tensor places = is_bad.flatten().nonzero(); places.numel() > 0) {
    TORCH_CHECK_VALUE(false, message, places[0].item<int64_t>());
  }
  return values.clone(at::MemoryFormat::Contiguous);
}

}  // namespace

at::Tensor to_edge_index(const at::Tensor& indices, const OptionalSize& corpus_size) {
  return call_operator<"to_edge_index">(indices, corpus_size);
}

at::Tensor batch_to_ptr(const at::Tensor& batch, const OptionalSize& batch_size) {
  return call_operator<"batch_to_ptr">(batch, batch_size);
}

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_composite<&edges_of>(library,
                              "to_edge_index(Tensor indices, SymInt? corpus_size=None) -> Tensor");
  define_composite<&offsets_of>(library,
                                "batch_to_ptr(Tensor batch, SymInt? batch_size=None) -> Tensor");
  define_operator<&checked_host>(library,
                                 "_edge_indices(Tensor indices, SymInt corpus_size) -> Tensor",
                                 /*is_captured=*/false);
  define_operator<&offsets_host>(
      library, "_batch_to_ptr(Tensor batch, SymInt batch_size) -> Tensor", /*is_captured=*/false);
  define_operator<&unless_host>(library,
                                "_unless(Tensor values, Tensor is_bad, str message) -> Tensor",
                                /*is_captured=*/false);
}

}  // namespace torch_knn
