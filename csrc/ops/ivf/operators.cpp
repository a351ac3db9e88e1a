// The operators of a search: their checks and derivatives.

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include "ops/index/search.h"
#include "ops/ivf/search.h"
#include "support/autograd_node.h"
#include "support/dispatch.h"

namespace torch_knn::ivf {
namespace {

// How many ids an argument covers. Only on the CPU can a shortfall be found without waiting.
void limit_ids(const char* name, int64_t covered, const Index& index, Eligibility& eligibility) {
  eligibility.id_limit = std::min(eligibility.id_limit, covered);
  if (!index.codes.is_cpu() || index.capacity() == 0 || covered >= index.read_header().next_id) {
    return;
  }
  check_covers(name, covered, index.slot_ids.max().item<int64_t>());
}

template <bool kIsMeta>
Found search_kernel(const at::Tensor& query, at::TensorList tensors, std::string_view metric,
                    std::string_view storage, c10::SymInt k, OptionalSize n_probe,
                    OptionalSize corpus_rows, const OptionalTensor& mask,
                    const OptionalTensor& query_group, const OptionalTensor& corpus_group,
                    bool same_group) {
  const Index index = Index::from(tensors, metric, storage);
  const c10::SymDimVector shape =
      check_index_search(index.named(), index.centroid_bits.sym_size(1), query, k,
                         {mask, query_group, corpus_group, same_group});
  if (n_probe) {
    TORCH_SYM_CHECK(n_probe->sym_ge(1), "n_probe must be at least 1, got ", *n_probe);
  }
  if constexpr (kIsMeta) {
    const at::TensorOptions integers = query.options().dtype(at::kLong);
    return {at::empty_symint(shape, query.options()), at::empty_symint(shape, integers),
            at::empty_symint(shape, integers)};
  }
  const c10::DeviceGuard guard(query.device());
  const at::AutoDispatchBelowADInplaceOrView below;
  Eligibility eligibility = {mask.value_or(at::Tensor()), query_group.value_or(at::Tensor()),
                             corpus_group.value_or(at::Tensor()), same_group};
  if (corpus_rows) limit_ids("corpus", corpus_rows->expect_int(), index, eligibility);
  if (mask) limit_ids("corpus_mask", mask->size(0), index, eligibility);
  if (corpus_group) limit_ids("corpus_group", corpus_group->size(0), index, eligibility);
  return search_lists(index, query, k.expect_int(),
                      n_probe ? n_probe->expect_int() : default_probes(index, k.expect_int()),
                      eligibility);
}

// _ivf_rows: decoded rows, and where each slot's is among them. They are never more than the slots.
template <bool kIsMeta>
TensorPair rows_kernel(const at::Tensor& slots, at::TensorList tensors, std::string_view metric,
                       std::string_view storage) {
  const Index index = Index::from(tensors, metric, storage);
  check_same_device({"slots", slots}, index.named());
  TORCH_CHECK(slots.scalar_type() == at::kLong, "slots must be int64, got ", slots.scalar_type());
  const c10::SymInt count = slots.sym_numel().min(index.slot_ids.sym_size(0));
  if constexpr (kIsMeta) {
    return {at::empty_symint({count, index.centroid_bits.sym_size(1)},
                             slots.options().dtype(at::kFloat)),
            at::empty_symint(slots.sym_sizes(), slots.options())};
  }
  const c10::DeviceGuard guard(slots.device());
  const at::Tensor all = at::arange(count.expect_int(), slots.options());
  const bool takes_all = count < slots.numel();
  const at::Tensor decoded = takes_all ? all : slots.contiguous().view(-1);
  return {index.decode(decoded, index.lists_of(decoded)),
          takes_all ? slots.clone(at::MemoryFormat::Contiguous)
                    : all.view(slots.sizes()).masked_fill(slots.lt(0), -1)};
}

// A corpus and indices into it, which stand for the found slots.
TensorPair stored_rows(const at::Tensor& slots, at::TensorList tensors, std::string_view metric,
                       std::string_view storage) {
  const Index index = Index::from(tensors, metric, storage);
  if (index.kind.storage == Storage::Float32) return {index.codes.view(at::kFloat), slots};
  static const auto op = find_operator<decltype(rows_kernel<true>)>("_ivf_rows");
  return op.call(slots, tensors, metric, storage);
}

const auto& search_handle() {
  static const auto op = find_operator<decltype(search_kernel<true>)>("_ivf_search");
  return op;
}

Found search_autograd(const at::Tensor& query, at::TensorList tensors, std::string_view metric,
                      std::string_view storage, c10::SymInt k, OptionalSize n_probe,
                      OptionalSize corpus_rows, const OptionalTensor& mask,
                      const OptionalTensor& query_group, const OptionalTensor& corpus_group,
                      bool same_group) {
  Found found = below_autograd([&] {
    return search_handle().call(query, tensors, metric, storage, std::move(k), std::move(n_probe),
                                std::move(corpus_rows), mask, query_group, corpus_group,
                                same_group);
  });
  if (is_differentiated({query})) {
    const auto [rows, indices] = stored_rows(std::get<2>(found), tensors, metric, storage);
    attach_distance_derivative(query, rows, indices, std::get<0>(found), metric, 2);
  }
  return found;
}

TensorPair search_composite(at::TensorList tensors, std::string_view metric,
                            std::string_view storage, const at::Tensor& query, c10::SymInt k,
                            OptionalSize n_probe, const OptionalTensor& corpus,
                            const OptionalTensor& mask, const OptionalTensor& query_group,
                            const OptionalTensor& corpus_group, bool same_group,
                            OptionalSize shortlist) {
  const auto select = [&](const at::Tensor& rows, const c10::SymInt& count,
                          OptionalSize corpus_rows) {
    return std::make_from_tuple<IndexSearch::Found>(
        search_handle().call(rows, tensors, metric, storage, count, n_probe, std::move(corpus_rows),
                             mask, query_group, corpus_group, same_group));
  };
  const auto rows_of = [&](const at::Tensor& slots) {
    return stored_rows(slots, tensors, metric, storage);
  };
  return IndexSearch{select, rows_of, metric, storage == "pq"}.run(query, k, corpus,
                                                                   std::move(shortlist));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_composite<&search_composite>(
      library,
      "ivf_search(Tensor[] index, str metric, str storage, Tensor query, SymInt k, "
      "SymInt? n_probe=None, Tensor? corpus=None, Tensor? corpus_mask=None, "
      "Tensor? query_group=None, Tensor? corpus_group=None, bool same_group=False, "
      "SymInt? shortlist=None) -> (Tensor, Tensor)");
  define_private(library,
                 "_ivf_search(Tensor query, Tensor[] index, str metric, str storage, SymInt k, "
                 "SymInt? n_probe, SymInt? corpus_rows, Tensor? corpus_mask, Tensor? query_group, "
                 "Tensor? corpus_group, bool same_group) -> (Tensor, Tensor, Tensor)");
  implement<&search_kernel<true>, &search_kernel<false>, &search_autograd>(library, "_ivf_search");
  define_private(
      library,
      "_ivf_rows(Tensor slots, Tensor[] index, str metric, str storage) -> (Tensor, Tensor)");
  implement<&rows_kernel<true>, &rows_kernel<false>>(library, "_ivf_rows");
}

}  // namespace torch_knn::ivf
