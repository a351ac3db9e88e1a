"""Exact, differentiable k-nearest-neighbour search for PyTorch."""

# isort: off
from torch_knn import _library  # First: it registers the operators.

# isort: on
from torch_knn import _vmap, diagnostics, nn
from torch_knn.neighbors import (
    Neighbors,
    gather_neighbors,
    knn,
    knn_graph,
    neighbor_distance,
    neighbor_weights,
)

__version__ = _library.BUILD.version

cmake_prefix_path = str(_library.PACKAGE / "share" / "cmake")
"""Where `find_package(torch_knn)` finds the C++ library."""

_vmap.register_rules()

__all__ = [
    "Neighbors",
    "cmake_prefix_path",
    "diagnostics",
    "gather_neighbors",
    "knn",
    "knn_graph",
    "neighbor_distance",
    "neighbor_weights",
    "nn",
]
