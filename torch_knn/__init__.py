"""Exact, differentiable k-nearest-neighbour search and UMAP for PyTorch."""

from typing import TYPE_CHECKING

# isort: off
from torch_knn import _library  # First: it registers the operators.

# isort: on
from torch_knn import _vmap, diagnostics, nn, plot, umap
from torch_knn.neighbors import (
    Neighbors,
    gather_neighbors,
    knn,
    knn_graph,
    neighbor_distance,
    neighbor_weights,
)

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

__all__ = [
    "UMAP",
    "Neighbors",
    "ParametricUMAP",
    "cmake_prefix_path",
    "diagnostics",
    "gather_neighbors",
    "knn",
    "knn_graph",
    "neighbor_distance",
    "neighbor_weights",
    "nn",
    "plot",
    "umap",
]
