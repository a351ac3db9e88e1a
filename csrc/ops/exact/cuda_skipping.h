#pragma once

#include "kernels/cuda/exact/filter/skip.h"
#include "support/cuda_context.h"

namespace torch_knn {

// Chooses the corpus tiles for the two scans of each chunk in turn.
class TileSkipper {
 public:
  // `skipped` counts pairs of a query block and a corpus tile, and may be null.
  TileSkipper(const cuda::FilterWork<float>& work, bool uses_wgmma, int64_t* skipped,
              cuda::Device device);

  // Once the chunk is packed. `scratch` must last as long as the chunk.
  cuda::TileLists tiles_to_bound(cuda::ScanGrid grid, Scratch& scratch);

  // Once its thresholds are set.
  cuda::TileLists tiles_to_collect(cuda::ScanGrid grid, Scratch& scratch) const;

 private:
  cuda::TileSummaries allocate_summaries(int64_t tiles, Scratch& scratch) const;
  cuda::TileChoice allocate_choice(cuda::ScanGrid grid, Scratch& scratch) const;

  // How far each of `tiles` reaches towards each centre of the other side.
  const float* measure_extents(char* tiles, const cuda::TileSummaries& own,
                               const cuda::TileSummaries& other, bool is_corpus,
                               Scratch& scratch) const;

  const cuda::FilterWork<float>& work_;
  bool uses_wgmma_;
  int64_t* skipped_;
  cuda::Device device_;
  Scratch scratch_;
  cuda::TileSummaries of_corpus_;
  cuda::TileSummaries of_queries_ = {};
  float* gaps_ = nullptr;  // Between centres: [query tile][corpus tile].
};

// Orders of the rows of a search of one item, in which near rows mostly lie together.
struct ClusteredOrders {
  at::Tensor query;
  at::Tensor corpus;
};

ClusteredOrders order_by_cluster(const Search<float>& search);

}  // namespace torch_knn
