#include <utility>

#include "kernels/common/umap/placement.h"
#include "kernels/common/umap/ritz.h"
#include "ops/umap/adjacency.h"
#include "ops/umap/arguments.h"
#include "support/dispatch.h"
#include "support/progress.h"

namespace torch_knn::umap {
namespace {

// Products with the Laplacian, and dense steps between them.
constexpr int64_t kMaxSteps = 3000;
constexpr int64_t kMaxRounds = 40;
// The constant eigenvector, and spare ones that hasten the rest.
constexpr int64_t kExtraColumns = 5;
// Smaller components have no shape to find.
constexpr int64_t kLeastSolvedSize = 3;
constexpr int64_t kRowCost = 100;

class SubspaceIteration {
 public:
  SubspaceIteration(at::Tensor like, const Subspace& space, int64_t wanted, uint64_t key)
      : like_(std::move(like)),
        space_(space),
        wanted_(wanted),
        quads_(space.graph.vertices * space.quads()),
        entries_(space.columns * space.columns),
        part_count_(space.partition().block_count(Subspace::kRowsPerPart)),
        block_(like_, quads_),
        other_(like_, quads_),
        parts_(like_, part_count_ * entries_),
        moments_(like_, space.solved * entries_),
        bases_(like_, space.solved * entries_),
        scratch_(like_, space.solved * entries_),
        filters_(like_, space.solved) {
    parallel_for(like_, space.graph.vertices, kRowCost, StartBlock{space, key, values_of(block_)});
  }

  // Returns whether every component converged.
  bool run() {
    if (space_.solved == 0) return true;
    Progress progress("spectral start", kMaxSteps);
    int32_t degree = rotate();
    for (int64_t round = 0, steps = 0; degree > 0 && round < kMaxRounds && steps < kMaxSteps;
         ++round) {
      const DevicePace pace(like_, quads_ * kRowCost);
      for (int32_t step = 0; step < degree && steps < kMaxSteps; ++step) {
        parallel_for(like_, quads_, kRowCost,
                     FilterStep{space_, filters_.data(), step, block_.data(), other_.data()});
        std::swap(block_, other_);
        if (pace.has_caught_up(++steps)) progress.update(steps);
      }
      degree = rotate();
    }
    progress.finish();
    return degree == 0;
  }

  const float* vectors() const { return values_of(block_); }

 private:
  static float* values_of(const Buffer<Quad>& block) {
    return reinterpret_cast<float*>(block.data());
  }

  // Turns the block into Ritz vectors, and returns the greatest degree of the next filters.
  int32_t rotate() {
    parallel_for(like_, quads_, kRowCost, ApplyLaplacian{space_, block_.data(), other_.data()});
    parallel_for(like_, part_count_ * entries_, 8 * Subspace::kRowsPerPart,
                 PartMoments{space_, values_of(block_), values_of(other_), parts_.data()});
    parallel_for(like_, space_.solved * entries_, 4 * ceil_div(part_count_, space_.solved),
                 SumMoments{space_, parts_.data(), moments_.data()});
    parallel_for_teams(like_, space_.solved, 20 * entries_ * space_.columns,
                       SolveRitz{moments_.data(), space_.columns, wanted_, bases_.data(),
                                 scratch_.data(), filters_.data()});
    const Buffer<int32_t> degree(like_, 1);
    parallel_reduce(like_, space_.solved, GreatestDegree{filters_.data(), degree.data()});
    parallel_for(like_, quads_ * Quad::kColumns, 4 * space_.columns,
                 RotateBlock{space_, bases_.data(), values_of(block_), values_of(other_)});
    std::swap(block_, other_);
    return degree.read_first();
  }

  at::Tensor like_;
  Subspace space_;
  int64_t wanted_;
  int64_t quads_;
  int64_t entries_;
  int64_t part_count_;
  Buffer<Quad> block_;
  Buffer<Quad> other_;
  Buffer<Moments> parts_;
  Buffer<Moments> moments_;
  Buffer<double> bases_;
  Buffer<double> scratch_;
  Buffer<Filter> filters_;
};

void place_components(const Subspace& space, const float* vectors, uint64_t key,
                      const at::Tensor& positions) {
  const int64_t width = positions.size(1);
  const at::Tensor areas =
      at::empty({space.components.count}, positions.options().dtype(at::kLong));
  parallel_for(positions, areas.numel(), kRowCost,
               CellAreas{space.components, width, areas.mutable_data_ptr<int64_t>()});
  const at::Tensor running_areas = areas.cumsum(0);
  const at::Tensor reaches = at::zeros({space.solved, width, 2}, positions.options());
  parallel_for(
      positions, positions.numel(), kRowCost,
      MeasureReach{space, width, vectors, static_cast<int32_t*>(reaches.mutable_data_ptr())});
  parallel_for(positions, positions.numel(), kRowCost,
               PlaceVertices{space, width, vectors, reaches.const_data_ptr<float>(),
                             running_areas.const_data_ptr<int64_t>(), key,
                             positions.mutable_data_ptr<float>()});
}

at::Tensor spectral_host(bool is_meta, const at::Tensor& edge_index, const at::Tensor& weights,
                         c10::SymInt vertices, int64_t n_components, c10::SymInt seed) {
  check_edges(edge_index, weights);
  check_count("n", vertices.maybe_as_int().value_or(0), 0);
  check_count("n_components", n_components, 1, kMaxSetting);
  at::Tensor positions =
      at::empty_symint({std::move(vertices), n_components}, weights.options().dtype(at::kFloat));
  if (is_meta) return positions;
  const int64_t n = positions.size(0);
  const AdjacencyLists graph(edge_index, weights, n);
  if (n == 0) return positions;
  const ComponentLists components(positions, graph.view());
  const Buffer<float> degrees(positions, n);
  // A component of s vertices has s - 1 eigenvectors to give.
  const int64_t wanted = std::min({n_components, kMaxSolvedAxes, n - 1});
  const Subspace space = {graph.view(), components.view(),
                          components.count_of_at_least(kLeastSolvedSize),
                          round_up(wanted + kExtraColumns, Quad::kColumns), degrees.data()};
  SubspaceIteration iteration(positions, space, wanted, derive_key(seed.expect_int(), 0));
  if (!iteration.run()) {
    warn(c10::str("UMAP's spectral start did not converge within its cap of ", kMaxSteps,
                  " steps, and falls back on its last estimate. The layout may have folds; more "
                  "neighbours or another start can help."));
  }
  place_components(space, iteration.vectors(), derive_key(seed.expect_int(), 1), positions);
  return positions;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_knn, library) {
  define_operator<&spectral_host>(
      library,
      "umap_spectral_init(Tensor edge_index, Tensor weights, SymInt n, int n_components=2, "
      "SymInt seed=0) -> Tensor");
}

}  // namespace torch_knn::umap
