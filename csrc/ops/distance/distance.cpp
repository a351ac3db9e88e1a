#include "ops/distance/distance.h"

#include "ops/sparse/sparse.h"
#include "support/dispatch.h"

namespace torch_knn {
namespace {

at::Tensor sparse_neighbor_distance(const at::Tensor& query, const at::Tensor& corpus,
                                    const at::Tensor& indices, std::string_view metric, double p) {
  const sparse::Operands operands({"query", query}, {"corpus", corpus}, metric, p);
  check_same_device({"indices", indices}, {"query", query});
  check_integer({"indices", indices});
  TORCH_CHECK(indices.dim() == 2 && indices.size(0) == query.size(0), "indices must have shape [",
              query.size(0), ", k], got ", indices.sizes());
  const at::Tensor is_outside = indices.lt(-1) | indices.ge(corpus.size(0));
  TORCH_CHECK(!is_outside.any().item<bool>(), "indices must be -1 or below ", corpus.size(0),
              ", got ", indices.masked_select(is_outside)[0].item<int64_t>());
  return sparse::pair_distances(operands, indices.to(at::kLong));
}

at::Tensor neighbor_distance_composite(const at::Tensor& query, const at::Tensor& corpus,
                                       const at::Tensor& indices, std::string_view metric,
                                       double p) {
  if (sparse::is_sparse(query) || sparse::is_sparse(corpus)) {
    return sparse_neighbor_distance(query, corpus, indices, metric, p);
  }
  check_pairs(query, corpus, indices, {});
  const Operands operands({"query", query}, {"corpus", corpus}, metric, p);
  return call_pair_distance(operands.query, operands.corpus, indices, operands.metric, p);
}

at::Tensor pairwise_distance_composite(const at::Tensor& x, const OptionalTensor& y,
                                       std::string_view metric, double p) {
  const Named second = y ? Named{"y", *y} : Named{"x", x};
  check_rows({"x", x}, second);
  const Operands operands({"x", x}, second, metric, p);
  return call_pair_distance(operands.query, operands.corpus, {}, operands.metric, p);
}

}  // namespace

Wanted parse_wanted(int64_t wanted, const at::Tensor& query, const at::Tensor& corpus) {
  const auto sum = static_cast<int64_t>(Wanted::Sum);
  TORCH_CHECK(wanted >= 0 && wanted <= sum, "wanted must be within [0, ", sum, "], got ", wanted);
  TORCH_CHECK(wanted != sum || corpus.sym_sizes() == query.sym_sizes(),
              "corpus must have the shape of query (", query.sym_sizes(),
              ") to share its gradient, got ", corpus.sym_sizes());
  return static_cast<Wanted>(wanted);
}

c10::SymDimVector check_pairs(const at::Tensor& query, const at::Tensor& corpus,
                              const OptionalTensor& indices,
                              std::initializer_list<Named> per_pair) {
  c10::SymDimVector shape = check_rows({"query", query}, {"corpus", corpus});
  if (indices) {
    check_same_device({"indices", *indices}, {"query", query});
    check_integer({"indices", *indices});
    TORCH_CHECK(indices->dim() >= 2, "indices must have shape [..., n, k], got ",
                indices->sym_sizes());
    TORCH_SYM_CHECK(indices->sym_size(-2).sym_eq(query.sym_size(-2)),
                    "indices must have as many rows as query (", query.sym_size(-2), "), got ",
                    indices->sym_size(-2));
    shape = broadcast_batch({"indices", *indices}, shape, "query and corpus");
  }
  shape.append({query.sym_size(-2), indices ? indices->sym_size(-1) : corpus.sym_size(-2)});
  for (const Named& argument : per_pair) {
    check_same_device(argument, {"query", query});
    const at::ScalarType dtype = distance_options(query).dtype().toScalarType();
    TORCH_CHECK(argument.tensor.scalar_type() == dtype, argument.name, " must be ", dtype, ", got ",
                argument.tensor.scalar_type());
    TORCH_CHECK(argument.tensor.sym_sizes() == c10::SymIntArrayRef(shape), argument.name,
                " must have shape ", c10::SymIntArrayRef(shape), ", got ",
                argument.tensor.sym_sizes());
  }
  return shape;
}

at::Tensor call_pair_distance(const at::Tensor& query, const at::Tensor& corpus,
                              const OptionalTensor& indices, std::string_view metric, double p) {
  return call_operator<"_neighbor_distance">(query, corpus, indices, metric, p);
}

at::Tensor neighbor_distance(const at::Tensor& query, const at::Tensor& corpus,
                             const at::Tensor& indices, std::string_view metric, double p) {
  return call_operator<"neighbor_distance">(query, corpus, indices, metric, p);
}

at::Tensor pairwise_distance(const at::Tensor& x, const OptionalTensor& y, std::string_view metric,
                             double p) {
  return call_operator<"pairwise_distance">(x, y, metric, p);
}

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_composite<&neighbor_distance_composite>(
      library,
      "neighbor_distance(Tensor query, Tensor corpus, Tensor indices, str metric='euclidean', "
      "float p=2.0) -> Tensor");
  define_composite<&pairwise_distance_composite>(
      library,
      "pairwise_distance(Tensor x, Tensor? y=None, str metric='euclidean', float p=2.0) -> Tensor");
}

}  // namespace torch_knn
