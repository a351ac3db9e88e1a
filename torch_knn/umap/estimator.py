"""The UMAP estimator."""

import copy
import warnings
from typing import Any

import torch
from scipy import sparse
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torch_knn._inputs import ArrayLike, for_metric, read_distances, read_rows
from torch_knn._storage import FilePath
from torch_knn.neighbors import knn
from torch_knn.umap._base import Estimator, FitRequest, Self, for_storage
from torch_knn.umap._copies import folded_columns
from torch_knn.umap._edits import edited_positions
from torch_knn.umap._graph import build_graph, warn_of_strays
from torch_knn.umap._neighbors import nearest_entries
from torch_knn.umap._options import exponent_of, reach_of
from torch_knn.umap._start import read_start, start_positions
from torch_knn.umap._strays import has_no_neighbor, spread_around
from torch_knn.umap.functional import FuzzyGraph, optimize_layout
from torch_knn.umap.placement import UMAPTransform, by_row, place, residuals_of, signatures_of


class UMAP(Estimator):
    """Uniform Manifold Approximation and Projection (McInnes, Healy and Melville, 2018).

    It has umap-learn's parameters and defaults, and `device`: by default a tensor's own, and else
    the GPU if there is one. An option that it does not support raises. One `random_state` gives one
    result. Tensors give tensors, and other input gives NumPy arrays.

    Attributes:
        embedding_: The training rows' positions, `[n, n_components]` in float32.
        graph_: Their fuzzy graph, as a symmetric CSR matrix.
    """

    _KIND = "UMAP"
    _FIT_ATTRIBUTES = (*Estimator._FIT_ATTRIBUTES, "_module")

    def to_module(self) -> UMAPTransform:
        """`transform` as a scriptable module of its own, differentiable in its input."""
        check_is_fitted(self)
        return copy.deepcopy(self._current_module())

    @classmethod
    def load(cls: type[Self], path: FilePath, device: str | torch.device | None = None) -> Self:
        """Reads what `save` wrote: to `device`, or to the fit's device, or else to the CPU."""
        return cls._load(path, device)

    def _read(
        self, data: ArrayLike, device: torch.device, is_fit: bool
    ) -> "Tensor | sparse.csr_matrix":
        metric = self.metric if is_fit else self._module.metric
        if metric != "precomputed":
            dtype = None if is_fit else torch.promote_types(self._module.rows.dtype, torch.float32)
            matrix = for_metric(read_rows(data, device, copy=is_fit, dtype=dtype), metric)
        else:
            matrix = read_distances(data, device)
            if is_fit and matrix.shape[0] != matrix.shape[1]:
                raise ValueError(
                    f"X must be square with metric='precomputed', got shape {list(matrix.shape)}"
                )
        self._check_features(data, is_fit)
        return matrix

    def _embed(self, data: ArrayLike, request: FitRequest) -> tuple[Tensor, FuzzyGraph]:
        n, curve = data.shape[0], (request.a, request.b)
        start = read_start(self, n, request.device)
        graph = build_graph(data, request.labels, self, request.device)
        data, is_stray = graph.data, graph.strays()
        is_outside = graph.vertices < 0
        # Asked now, so that the host need not wait for the layout.
        has_strays = bool(is_stray.any())
        has_outsiders = len(graph.rows) < n and bool(is_outside.any())
        # Small data is cheap, and gains from a longer descent.
        default_epochs = 500 if len(graph.rows) <= 10_000 else 200
        positions = optimize_layout(
            start_positions(start, data, graph, int(self.n_components), request.seed),
            *graph.edges,
            *curve,
            default_epochs if self.n_epochs is None else int(self.n_epochs),
            float(self.learning_rate),
            int(self.negative_sample_rate),
            float(self.repulsion_strength),
            request.seed,
        )
        if has_strays:
            positions = spread_around(positions, is_stray, *curve)
        embedding, reach = by_row(positions, graph.vertices), reach_of(self)
        self._module = UMAPTransform(
            signatures_of(data, graph.neighbors) if self.metric == "precomputed" else data,
            torch.zeros_like(graph.vertices, dtype=torch.bool).index_fill(0, graph.rows, True),
            embedding,
            by_row(residuals_of(positions, graph.neighbors, *curve, reach), graph.vertices),
            graph.neighbors.indices.shape[1] + 1,
            self.metric,
            exponent_of(self),
            *curve,
            reach,
        )
        if has_outsiders:
            embedding[is_outside] = _positions_of(data[is_outside], self._module)[0]
        if has_strays or has_outsiders:
            warn_of_strays(graph, is_stray, "so they are set apart around the others")
        return embedding, graph.among_rows()

    def _current_module(self) -> UMAPTransform:
        edited = edited_positions(self.embedding_, self._module.embedding)
        return self._module if edited is None else self._module._moved_to(edited)

    def _place(self, data: ArrayLike) -> Tensor:
        positions, strays = _positions_of(data, self._current_module())
        if strays > 0:
            warnings.warn(
                f"{strays} of the rows have no real neighbour, so they are set apart around the "
                "training rows",
                stacklevel=2,
            )
        return positions

    def _model_state(self, for_file: bool) -> dict[str, Any]:
        settings = {
            name: getattr(self._module, name) for name in ("k", "metric", "p", "a", "b", "reach")
        }
        return settings | {
            name: for_storage(buffer, for_file) for name, buffer in self._module.named_buffers()
        }

    def _restore_model(self, state: dict[str, Any]) -> None:
        self._module = UMAPTransform(**state).to(self._device)
        if not self._module._is_consistent():
            raise ValueError("the stored model is damaged: its tensors do not fit one another")


def _positions_of(data: ArrayLike, module: UMAPTransform) -> tuple[Tensor, int]:
    """The module's result, in bounded memory and for sparse distances too; and how many strayed."""
    if module.metric == "precomputed":
        found = nearest_entries(data, module.k, module.is_vertex)
    else:
        found = knn(
            data, module.rows, module.k, module.metric, module.p, corpus_mask=module.is_vertex
        )
    is_dense = isinstance(data, Tensor)
    positions = place(module._usable(found), module.embedding, module.a, module.b, module.residuals)
    if module._has_signatures() and is_dense:
        positions = module._with_training_rows(positions, data)
    elif module._has_signatures():
        known = module._rows_signed(folded_columns(data, module.rows.shape[1]))
        positions = module._at_rows(positions, known)
    strays = int(has_no_neighbor(found, module.reach, module.metric).sum())
    if strays > 0:
        positions = module._with_strays_apart(
            positions, found, data if is_dense else found.distances
        )
    return positions, strays
