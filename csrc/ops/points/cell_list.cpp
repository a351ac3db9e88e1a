// Finds the pairs of a neighbour list, on either device.

#include <algorithm>

#include "kernels/common/points/pairs.h"
#include "ops/points/neighbor_list.h"
#include "support/batch_layout.h"
#include "support/diagnostics.h"
#include "support/huge_pages.h"
#include "support/parallel_for.h"
#include "tuning/point_paths.h"
#include "tuning/workspace.h"

namespace torch_knn {
namespace {

// Roughly, in operations.
constexpr int64_t kWalkCost = 2048;

int note_room(int64_t atoms) {
  const int64_t fitting =
      tuning::workspace_share(2, 3) / int64_t{sizeof(PairNotes::Note)} / (atoms + 1);
  return static_cast<int>(std::min<int64_t>(fitting, PairNotes::kMaxRoom));
}

void refuse(PairFault fault, const Atoms& atoms, double cutoff) {
  const int64_t place = fault.place;
  if (fault.kind == PairFault::Offsets && atoms.ptr) {
    TORCH_CHECK(false, "ptr must be non-decreasing and within [0, ", atoms.x.size(0), "], got ",
                (*atoms.ptr)[place].item<int64_t>(), " and then ",
                (*atoms.ptr)[place + 1].item<int64_t>(), " at position ", place);
  }
  TORCH_CHECK(fault.kind != PairFault::AtomInNoSystem, "ptr must start at 0 and end at ",
              atoms.x.size(0), ", got offsets that leave out atom ", place,
              ". batch_to_ptr makes offsets from each atom's system number.");
  const std::string system = atoms.ptr ? c10::str(" in system ", place) : "";
  TORCH_CHECK(fault.kind != PairFault::NonFiniteCell, "cell must be finite, got NaN or infinity",
              system);
  TORCH_CHECK(fault.kind != PairFault::SingularCell,
              "cell must not be singular, got periodic vectors that are zero or linearly dependent",
              system, ". Set pbc to False for an axis that does not repeat.");
  TORCH_CHECK(fault.kind != PairFault::ThinCell, "r must reach at most ", kMaxImages,
              " images of the cell, got ", cutoff, ", which reaches more", system,
              ". Do r and cell have the same unit?");
  TORCH_CHECK(fault.kind != PairFault::NonFinitePosition,
              "x must be finite, got NaN or infinity in row ", place);
  TORCH_CHECK(fault.kind != PairFault::FarPosition, "x must lie within ", kMaxCellsAway,
              " cells of the origin, got row ", place, " beyond that");
}

// Owns a cell list, and each atom's offset among the pairs.
template <class T>
class PairSearch {
 public:
  PairSearch(const Atoms& atoms, const PairOptions& options)
      : x_(atoms.x.contiguous()),
        ptr_(atoms.ptr ? atoms.ptr->to(at::kLong).contiguous() : at::Tensor()),
        size_(x_.size(0)),
        width_(static_cast<int>(x_.size(1))) {
    const Partition systems = {atoms.ptr ? ptr_.numel() - 1 : 1, size_,
                               data_or_null<int64_t>(ptr_)};
    const int64_t slots = BinTable::slots_for(systems);
    // The offsets, the fault, and the starts of the slots.
    counters_ = at::zeros({size_ + 2 + slots + 1}, x_.options().dtype(at::kLong));
    offsets_ = counters_.mutable_data_ptr<int64_t>();
    choice_.list.systems = systems;
    choice_.list.fault = offsets_ + size_ + 1;
    choice_.list.starts = offsets_ + size_ + 2;
    choice_.list.slots = slots;
    choice_.cutoff = options.cutoff;
    choice_.half = options.half;
    notes_.room = walks_by_warps() ? 0 : note_room(size_);
    Lattice* lattices = nullptr;
    Arrival* arrivals = nullptr;
    int32_t* members = nullptr;
    const auto lay_out = [&](Pieces& pieces) {
      choice_.list.lattices = lattices = pieces.take<Lattice>(systems.count);
      choice_.list.atoms = pieces.take<BinnedAtom>(size_);
      choice_.list.rough_atoms = pieces.take<RoughAtom>(size_);
      choice_.list.homes = pieces.take<AtomHome>(size_);
      notes_.sizes = pieces.take<int32_t>(size_);
      notes_.notes = pieces.take<PairNotes::Note>(size_ * notes_.room);
      arrivals = pieces.take<Arrival>(size_);
      members = pieces.take<int32_t>(size_);
      if (options.k) choice_.limits = pieces.take<PairKey>(size_);
    };
    Pieces::take_together(lay_out, [&](size_t bytes) {
      memory_ = at::empty({static_cast<int64_t>(bytes)}, x_.options().dtype(at::kByte));
      return with_huge_pages(memory_).mutable_data_ptr();
    });
    make_lattices(atoms, lattices);
    sort_atoms(arrivals, members);
    if (options.k) parallel_for_teams(x_, size_, walk_cost(), FindLimits{choice_, *options.k});
    walk(CountPairs{choice_, notes_, offsets_});
    counters_.narrow(0, 0, size_ + 1).cumsum_(0);
  }

  // Waits for the device.
  std::pair<int64_t, PairFault> read_count() const {
    const at::Tensor copy = counters_.narrow(0, size_, 2).cpu();
    const auto* values = copy.const_data_ptr<int64_t>();
    return {values[0], PairFault::of(values[1])};
  }

  PairTensors write(int64_t size, bool pads) const {
    PairTensors result = empty_pairs(x_, size);
    const auto& [i, j, shifts, vectors, count] = result;
    const PairArrays<T> out = {with_huge_pages(i).template mutable_data_ptr<int64_t>(),
                               with_huge_pages(j).template mutable_data_ptr<int64_t>(),
                               with_huge_pages(shifts).template mutable_data_ptr<int32_t>(),
                               with_huge_pages(vectors).template mutable_data_ptr<T>(),
                               size,
                               width_};
    walk(ListPairs{choice_, notes_, offsets_, out.second_atoms, size});
    parallel_for_teams(x_, size_, kWalkCost, WritePairs<T>{choice_.list, notes_, offsets_, out});
    parallel_for(x_, pads ? size + 1 : 1, 4,
                 PadPairs<T>{out, offsets_ + size_, choice_.list.fault, size_,
                             count.template mutable_data_ptr<int64_t>()});
    return result;
  }

 private:
  // With k, the result does not bound an atom's time, so Ctrl-C must be able to come after each.
  int64_t walk_cost() const { return choice_.limits ? kParallelGrain : kWalkCost; }

  bool walks_by_warps() const {
    return x_.is_cuda() && !tuning::atoms_walk_by_lanes(size_, forced_path());
  }

  template <class Kernel>
  void walk(const Kernel& kernel) const {
    if (x_.is_cuda() && !walks_by_warps()) {
      return on_cuda(
          [&](auto device) { cuda::launch_for(ByLanes<Kernel>{kernel}, size_, device); });
    }
    parallel_for_teams(x_, size_, walk_cost(), kernel);
  }

  void make_lattices(const Atoms& atoms, Lattice* lattices) const {
    const at::Tensor cell = atoms.cell ? atoms.cell->contiguous() : at::Tensor();
    const at::Tensor pbc = atoms.pbc ? atoms.pbc->contiguous() : at::Tensor();
    const CellList& list = choice_.list;
    parallel_for(x_, list.systems.count, 512,
                 MakeLattices<T>{list.systems, width_, choice_.cutoff, data_or_null<T>(cell),
                                 atoms.cell && cell.dim() == 3 ? width_ * width_ : 0,
                                 data_or_null<bool>(pbc), atoms.pbc && pbc.dim() == 2 ? width_ : 0,
                                 lattices, list.fault});
  }

  void sort_atoms(Arrival* arrivals, int32_t* members) const {
    const CellList& list = choice_.list;
    parallel_for(x_, size_, 64, BinAtoms<T>{list, x_.const_data_ptr<T>(), width_, arrivals});
    counters_.narrow(0, size_ + 2, list.slots + 1).cumsum_(0);
    parallel_for(x_, size_, 8, ListMembers{list.starts, arrivals, members});
    parallel_for(x_, size_, 32, PlaceAtoms{list, arrivals, members});
  }

  at::Tensor x_;
  at::Tensor ptr_;
  int64_t size_;
  int width_;
  at::Tensor counters_;
  at::Tensor memory_;
  int64_t* offsets_ = nullptr;
  PairChoice choice_ = {};
  PairNotes notes_ = {};
};

}  // namespace

PairTensors empty_pairs(const at::Tensor& x, const c10::SymInt& size) {
  const at::TensorOptions integers = x.options().dtype(at::kLong);
  return {at::empty_symint({size}, integers), at::empty_symint({size}, integers),
          at::empty_symint({size, x.sym_size(1)}, integers.dtype(at::kInt)),
          at::empty_symint({size, x.sym_size(1)}, x.options()), at::empty({}, integers)};
}

PairTensors find_pairs(const Atoms& atoms, const PairOptions& options) {
  PairTensors result;
  visit_dtype(atoms.x, [&]<class T>(T) {
    const PairSearch<T> search(atoms, options);
    int64_t size = options.capacity.value_or(0);
    if (!options.capacity || atoms.x.is_cpu()) {
      const auto [count, fault] = search.read_count();
      refuse(fault, atoms, options.cutoff);
      size = options.capacity.value_or(count);
    }
    result = search.write(size, options.capacity.has_value());
  });
  return result;
}

}  // namespace torch_knn
