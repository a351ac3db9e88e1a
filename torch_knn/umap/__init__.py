"""UMAP: the estimators, and each step of the algorithm as a function on tensors.

The functions pass a graph as two tensors, `edge_index` and `weights`, which
:class:`~torch_knn.umap.FuzzyGraph` describes. Each function `f`, except the two for SciPy, is also
the operator `torch.ops.torch_knn.umap_f` and the C++ function `torch_knn::umap_f`.
"""

import importlib
from typing import TYPE_CHECKING

from torch_knn.umap.functional import (
    FuzzyGraph,
    combine,
    curve_parameters,
    edge_loss,
    embed,
    equilibrium,
    fuzzy_graph,
    local_radii,
    loss,
    optimize_layout,
    sample_edges,
    spectral_init,
    supervise,
    transform,
)
from torch_knn.umap.sparse import from_scipy, to_scipy

if TYPE_CHECKING:
    from torch_knn.umap.estimator import UMAP
    from torch_knn.umap.parametric import ParametricUMAP

__all__ = [
    "UMAP",
    "FuzzyGraph",
    "ParametricUMAP",
    "combine",
    "curve_parameters",
    "edge_loss",
    "embed",
    "equilibrium",
    "from_scipy",
    "fuzzy_graph",
    "local_radii",
    "loss",
    "optimize_layout",
    "sample_edges",
    "spectral_init",
    "supervise",
    "to_scipy",
    "transform",
]

# These import scikit-learn, which takes a second that users of the operators need not spend.
_ESTIMATOR_MODULES = {"UMAP": "estimator", "ParametricUMAP": "parametric"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> type:
        if name not in _ESTIMATOR_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_ESTIMATOR_MODULES[name]}"), name)
