#pragma once

// The kernels that measure stored rows and select among them. A warp takes one task at a time.

#include "kernels/cuda/index/ivf/scan.h"
#include "kernels/cuda/select/selector_space.h"

namespace torch_knn::cuda {

inline constexpr int kListWarps = 4;

struct ListGrid {
  SelectorSpace<ivf::ById> space;
  int64_t blocks;

  int64_t shared_bytes() const { return space.fits_lanes() ? 0 : space.shared_bytes(kListWarps); }
};

// A task is a query. It measures the rows that the scan's scores cannot rule out.
void launch_list_rerank(const ivf::ListSearch& search, const ListScan& scan, const ListGrid& grid,
                        Device device);

// A task is one split of a query's probed rows, all of which it measures. With several splits, the
// results go to `partials`, as [query][k][split].
void launch_list_direct(const ivf::ListSearch& search, int splits, ivf::Match* partials,
                        const ListGrid& grid, Device device);

// A task is a query.
void launch_list_merge(const ivf::ListSearch& search, int splits, const ivf::Match* partials,
                       const ListGrid& grid, Device device);

}  // namespace torch_knn::cuda
