"""Differentiable k-nearest-neighbour search, indexes and UMAP for PyTorch."""

from typing import TYPE_CHECKING

# isort: off
from torch_knn import _library  # First: it registers the operators.

# isort: on
from torch_knn import _dynamic_sizes, _onnx, _vmap, compat, diagnostics, distributed, nn, plot, umap
from torch_knn.clustering import KMeans, kmeans
from torch_knn.graphs import forest_graph, nn_descent
from torch_knn.index import (
    GraphIndex,
    IVFIndex,
    load_index,
    recall,
    save_index,
)
from torch_knn.neighbors import (
    Neighbors,
    gather_neighbors,
    knn,
    knn_graph,
    merge_neighbors,
    neighbor_distance,
    neighbor_weights,
    pairwise_distance,
    radius,
    radius_graph,
    select_k,
)
from torch_knn.points import (
    NeighborList,
    Ranges,
    batch_to_ptr,
    farthest_points,
    neighbor_list,
    range_search,
    to_edge_index,
)
from torch_knn.reductions import aggregate_neighbors, softmin
from torch_knn.streaming import knn_streamed

if TYPE_CHECKING:
    from torch_knn.umap import UMAP, ParametricUMAP
else:

    def __getattr__(name: str) -> type:
        if name not in ("UMAP", "ParametricUMAP"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(umap, name)


__version__ = _library.BUILD.version

cmake_prefix_path = str(_library.PACKAGE / "share" / "cmake")
"""Where `find_package(torch_knn)` finds the C++ library."""

_vmap.register_rules()
_dynamic_sizes.register_shapes()
_onnx.register_stand_ins()

__all__ = [
    "UMAP",
    "GraphIndex",
    "IVFIndex",
    "KMeans",
    "NeighborList",
    "Neighbors",
    "ParametricUMAP",
    "Ranges",
    "aggregate_neighbors",
    "batch_to_ptr",
    "cmake_prefix_path",
    "compat",
    "diagnostics",
    "distributed",
    "farthest_points",
    "forest_graph",
    "gather_neighbors",
    "kmeans",
    "knn",
    "knn_graph",
    "knn_streamed",
    "load_index",
    "merge_neighbors",
    "neighbor_distance",
    "neighbor_list",
    "neighbor_weights",
    "nn",
    "nn_descent",
    "pairwise_distance",
    "plot",
    "radius",
    "radius_graph",
    "range_search",
    "recall",
    "save_index",
    "select_k",
    "softmin",
    "to_edge_index",
    "umap",
]
