// The operators of neighbor_list, and their checks.

#include "ops/points/neighbor_list.h"

#include <torch_knn/points.h>

#include "kernels/common/points/lattice.h"
#include "ops/exact/request.h"
#include "support/autograd_node.h"
#include "support/traced_float.h"

namespace torch_knn {
namespace {

using OptionalCount = std::optional<c10::SymInt>;

// It has `rank` dimensions of the atoms' width, and before them perhaps one for the systems.
void check_per_system(Named argument, int64_t rank, const Atoms& atoms) {
  check_same_device(argument, {"x", atoms.x});
  const c10::SymIntArrayRef shape = argument.tensor.sym_sizes();
  const c10::SymInt width = atoms.x.sym_size(1);
  const c10::SymInt systems = atoms.ptr ? atoms.ptr->sym_size(0) - 1 : 1;
  const int64_t leading = argument.tensor.dim() - rank;
  c10::SymBool fits = leading == 0 || leading == 1;
  for (int64_t i = 0; i < argument.tensor.dim(); ++i) {
    fits = fits.sym_and(shape[i].sym_eq(i < leading ? systems : width));
  }
  TORCH_SYM_CHECK(fits, argument.name, " must have shape ", rank == 1 ? "[d]" : "[d, d]",
                  " or, with one for each system, ", rank == 1 ? "[B, d]" : "[B, d, d]",
                  " (d = ", width, ", B = ", systems, "), got ", shape);
}

void check_pair_options(double r, const OptionalCount& k, const OptionalCount& capacity) {
  TORCH_CHECK(r >= 0, "r must be at least 0, got ", r);
  if (k) {
    TORCH_SYM_CHECK(k->sym_ge(0), "k must be at least 0, got ", *k);
  }
  if (capacity) {
    TORCH_SYM_CHECK(capacity->sym_ge(0), "capacity must be at least 0, got ", *capacity);
  }
}

PairTensors pairs_host(bool is_meta, const at::Tensor& x, const OptionalTensor& cell,
                       const OptionalTensor& ptr, const OptionalTensor& pbc, double r,
                       const OptionalTensor& traced_r, OptionalCount k, bool half,
                       OptionalCount capacity) {
  const Atoms atoms = {x, ptr, cell, pbc};
  atoms.check();
  check_working_dtype({"x", x}, {"cell", cell.value_or(x)});
  const double cutoff = TracedFloat(r, traced_r).value(is_meta);
  check_pair_options(cutoff, k, capacity);
  if (!is_meta) {
    return find_pairs(atoms, {cutoff, k ? std::optional(k->expect_int()) : std::nullopt, half,
                              capacity ? std::optional(capacity->expect_int()) : std::nullopt});
  }
  TORCH_CHECK(capacity, "capacity must be given where there are no values, got None");
  return empty_pairs(x, *capacity);
}

template <OperatorName kName, class... Rest>
PairTensors pairs_autograd(const at::Tensor& x, const OptionalTensor& cell,
                           const OptionalTensor& ptr, const OptionalTensor& pbc, Rest... rest) {
  PairTensors pairs =
      below_autograd([&] { return call_operator<kName, PairTensors>(x, cell, ptr, pbc, rest...); });
  attach_pair_derivative({x, ptr, cell, pbc}, pairs);
  return pairs;
}

template <class Radius>
PairTensors pairs_composite(const at::Tensor& x, Radius r, const OptionalTensor& ptr,
                            const OptionalTensor& cell, const OptionalTensor& pbc, OptionalCount k,
                            bool half, OptionalCount capacity) {
  const at::ScalarType dtype = Atoms{x, ptr, cell, pbc}.check();
  const TracedFloat cutoff(r);
  check_pair_options(cutoff.given, k, capacity);
  const auto call = [&]<OperatorName kName> {
    return call_operator<kName, PairTensors>(
        x.to(dtype), cell ? OptionalTensor(cell->to(dtype)) : std::nullopt, ptr, pbc, cutoff.given,
        cutoff.traced, k, half, capacity);
  };
  return capacity ? call.template operator()<"_padded_pairs">()
                  : call.template operator()<"_all_pairs">();
}

template <class Radius>
void define_neighbor_list(torch::Library& library, const std::string& overload,
                          const std::string& type) {
  define_composite<&pairs_composite<Radius>>(
      library, "neighbor_list" + overload + "(Tensor x, " + type +
                   " r, Tensor? ptr=None, Tensor? cell=None, Tensor? pbc=None, SymInt? k=None, "
                   "bool half=False, SymInt? capacity=None) -> "
                   "(Tensor, Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace

at::ScalarType Atoms::check() const {
  check_dense({"x", x});
  TORCH_CHECK(x.dim() == 2, "x must have shape [atoms, d], got ", x.sym_sizes(),
              ". Join the systems of a batch, and pass their offsets as ptr.");
  TORCH_SYM_CHECK(x.sym_size(1).sym_ge(1).sym_and(x.sym_size(1).sym_le(kSpace)),
                  "x must have 1 to 3 columns, got ", x.sym_size(1),
                  ". range_search takes any number.");
  check_rows({"x", x}, {"x", x});
  SearchSide(SearchSide::kGraph, x, ptr).check();
  if (cell) check_per_system({"cell", *cell}, 2, *this);
  if (pbc) {
    TORCH_CHECK(cell, "pbc needs cell, got None");
    check_per_system({"pbc", *pbc}, 1, *this);
    TORCH_CHECK(pbc->scalar_type() == at::kBool, "pbc must be bool, got ", pbc->scalar_type());
  }
  return working_dtype({"x", x}, {"cell", cell.value_or(x)});
}

NeighborList neighbor_list(const at::Tensor& x, double r, const OptionalTensor& ptr,
                           const OptionalTensor& cell, const OptionalTensor& pbc,
                           const OptionalCount& k, bool half, const OptionalCount& capacity) {
  return std::make_from_tuple<NeighborList>(
      call_operator<"neighbor_list", PairTensors>(x, r, ptr, cell, pbc, k, half, capacity));
}

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_neighbor_list<const at::Scalar&>(library, ".Scalar", "Scalar");
  define_neighbor_list<double>(library, "", "float");
  const std::string rest =
      "x, Tensor? cell, Tensor? ptr, Tensor? pbc, float r, Tensor? traced_r, SymInt? k, bool half, "
      "SymInt? capacity) -> (Tensor, Tensor, Tensor, Tensor, Tensor)";
  using Kernel = KernelLike<&pairs_host>;
  define_operator<&pairs_host, Kernel{&pairs_autograd<"_padded_pairs">}>(
      library, "_padded_pairs(Tensor " + rest);
  define_dynamic<&pairs_host, Kernel{&pairs_autograd<"_all_pairs">}>(library,
                                                                     "_all_pairs(Tensor " + rest);
}

}  // namespace torch_knn
