// A neighbour list's vectors are linear in the positions and the cell. So both derivatives are sums
// and gathers over the pairs, which autograd can differentiate again.

#include "ops/aggregate/aggregate.h"
#include "ops/points/neighbor_list.h"
#include "ops/points/ranges.h"
#include "support/autograd_node.h"

namespace torch_knn {
namespace {

// A context's inputs are the positions and any cell.
enum PairConstant : uint8_t { FirstAtoms, SecondAtoms, Shifts, SystemOffsets };

// Sums values [E, c] into [count, c]. A target of -1 takes nothing.
at::Tensor sum_into(const at::Tensor& values, const at::Tensor& targets, const c10::SymInt& count) {
  return call_sum_choosers(values.unsqueeze(0), targets.unsqueeze(0).unsqueeze(2), {}, {}, count)
      .squeeze(0);
}

// Its transpose.
at::Tensor take_from(const at::Tensor& values, const at::Tensor& sources) {
  return call_sum_neighbors(values.unsqueeze(0), sources.unsqueeze(0).unsqueeze(2), {}, {})
      .squeeze(0);
}

bool has_cell_per_system(const Derivative::Context& context) {
  return context.saved.size() > SystemOffsets;
}

// -1 for an atom that bad offsets leave in none.
at::Tensor systems_of_atoms(const Derivative::Context& context) {
  const at::Tensor ptr = context.saved[SystemOffsets].to(at::kLong).contiguous();
  const at::Tensor systems = queries_of_entries(ptr, context.inputs[0].sym_size(0));
  return systems.masked_fill(systems.ge(ptr.sym_size(0) - 1), -1);
}

Tensors pairs_backward(const Derivative::Context& context, const Tensors& gradients,
                       const std::vector<bool>& needed) {
  const at::Tensor& upstream = gradients[0];
  const Tensors& saved = context.saved;
  const c10::SymInt atoms = context.inputs[0].sym_size(0);
  Tensors results(needed.size());
  if (needed[0]) {
    results[0] = sum_into(upstream, saved[SecondAtoms], atoms) -
                 sum_into(upstream, saved[FirstAtoms], atoms);
  }
  if (needed.size() > 1 && needed[1]) {
    const at::Tensor& cell = context.inputs[1];
    const c10::SymInt width = cell.sym_size(-1);
    const at::Tensor of_pairs = (saved[Shifts].unsqueeze(2) * upstream.unsqueeze(1))
                                    .reshape_symint({upstream.sym_size(0), width * width});
    const at::Tensor of_atoms = sum_into(of_pairs, saved[FirstAtoms], atoms);
    const at::Tensor of_cells =
        has_cell_per_system(context)
            ? sum_into(of_atoms, systems_of_atoms(context), cell.sym_size(0))
            : of_atoms.sum(0);
    results[1] = of_cells.reshape_symint(cell.sym_sizes());
  }
  return results;
}

Tensors pairs_forward(const Derivative::Context& context, const Tensors& tangents) {
  const Tensors& saved = context.saved;
  const at::Tensor moved =
      take_from(tangents[0], saved[SecondAtoms]) - take_from(tangents[0], saved[FirstAtoms]);
  if (tangents.size() == 1) return {moved};
  at::Tensor cells = tangents[1];
  if (has_cell_per_system(context)) {
    const at::Tensor of_atoms = take_from(cells.flatten(1), systems_of_atoms(context));
    cells = take_from(of_atoms, saved[FirstAtoms]).unflatten_symint(1, cells.sym_sizes().slice(1));
  }
  return {moved + (saved[Shifts].unsqueeze(2) * cells).sum(1)};
}

constexpr Derivative kPairVectors = {"NeighborListBackward", pairs_backward, pairs_forward,
                                     /*reads_inputs=*/false};

}  // namespace

void attach_pair_derivative(const Atoms& atoms, const PairTensors& pairs) {
  const auto& [i, j, shifts, vectors, count] = pairs;
  Derivative::Context context = {{atoms.x}, {i, j, shifts}, {}};
  if (atoms.cell) context.inputs.push_back(*atoms.cell);
  if (atoms.cell && atoms.cell->dim() == 3 && atoms.ptr) context.saved.push_back(*atoms.ptr);
  attach_derivative(kPairVectors, std::move(context), vectors);
}

}  // namespace torch_knn
