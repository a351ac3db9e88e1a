"""The UMAP estimator."""

import copy
import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from scipy import sparse
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torch_knn._inputs import (
    ArrayLike,
    is_differentiated,
    is_sparse,
    read_distances,
    read_rows,
    read_sparse_rows,
)
from torch_knn._sparse_rows import take_rows
from torch_knn._storage import FilePath
from torch_knn._tracing import outside_graph
from torch_knn.neighbors import gather_neighbors
from torch_knn.umap._base import (
    Earlier,
    Estimator,
    FitRequest,
    RowGraph,
    Self,
    copied,
    for_storage,
    like,
)
from torch_knn.umap._combination import lay_out_both, with_copies_linked
from torch_knn.umap._edits import edited_positions
from torch_knn.umap._fitted import FittedMap, module_from
from torch_knn.umap._gradient import is_learned, obstacle_in, with_gradient, without_gradient
from torch_knn.umap._graph import TrainingGraph, build_graph, plain_graph, warn_of_strays
from torch_knn.umap._layout import lay_out, radii_in
from torch_knn.umap._metric import CALLABLE, Metric, name_of, rows_for, takes_sparse_rows
from torch_knn.umap._options import OUTPUT_METRICS, Options, draw_seed, reach_of
from torch_knn.umap._sphere import as_points, as_positions, wrapped
from torch_knn.umap._start import read_start, start_positions
from torch_knn.umap.functional import FuzzyGraph, local_radii
from torch_knn.umap.placement import UMAPTransform


class UMAP(Estimator):
    """Uniform Manifold Approximation and Projection (McInnes, Healy and Melville, 2018).

    It has umap-learn's parameters and defaults, and `device`: by default a tensor's own, and else
    the GPU if there is one. An option that it does not support raises. One `random_state` gives one
    result. Tensors give tensors, and other input gives NumPy arrays.

    Attributes:
        embedding_: The training rows' positions, `[n, n_components]` in float32.
        graph_: Their fuzzy graph, as a symmetric CSR matrix.
        rad_orig_: With `output_dens`, the logarithm of each row's local radius in the data.
        rad_emb_: The same in the embedding.
    """

    _KIND = "UMAP"
    _FIT_ATTRIBUTES = (*Estimator._FIT_ATTRIBUTES, "_map", "_radii", "_is_supervised")

    # None for a combination of models, which has no training rows.
    _map: FittedMap | None
    _radii: Tensor | None
    # None if the fit was stored before format 3.
    _is_supervised: bool | None

    @outside_graph
    def fit_transform(
        self, X: ArrayLike, y: ArrayLike = None, ensure_all_finite: object = True
    ) -> ArrayLike:
        """`fit`, then a copy of `embedding_`. Gradients reach a tensor `X`, through the fit.

        With `output_dens` it returns `rad_orig_` and `rad_emb_` too, and with
        `transform_mode="graph"` only `graph_`.
        """
        if self.transform_mode == "graph":
            return self.fit(X, y).graph_.copy()
        if isinstance(X, Tensor) and (
            is_differentiated(X) or callable(self.metric) or self.metric_kwds
        ):
            embedding = self._fit_differentiably(X, y)
        else:
            embedding = copied(self.fit(X, y).embedding_)
        return (embedding, self.rad_orig_, self.rad_emb_) if self.output_dens else embedding

    @outside_graph
    def inverse_transform(self, X: ArrayLike) -> ArrayLike:
        """Rows like those that lie at these positions. Gradients reach a tensor `X`."""
        with self._applying(X):
            fitted = self._current_map()
            if fitted.metric.name == "precomputed" or fitted.module.rows.is_sparse:
                raise ValueError(
                    "inverse_transform needs a fit on dense rows, not on sparse or precomputed ones"
                )
            positions = read_rows(X, self._device)
            if positions.shape[1] != self.embedding_.shape[1]:
                raise ValueError(
                    f"X must have {self.embedding_.shape[1]} columns, as embedding_ has, got "
                    f"{positions.shape[1]}"
                )
            return like(X, fitted.rows_at(positions))

    @outside_graph
    def update(self, X: ArrayLike, ensure_all_finite: object = True) -> "UMAP":
        """Adds rows to the training rows, and lets the layout go on from where it is."""
        fitted = self._current_map()
        if fitted.metric.name == "precomputed" or any(
            part is not None for part in self.precomputed_knn or ()
        ):
            raise ValueError(
                "update must search the rows, so it takes no precomputed distances or "
                "precomputed_knn"
            )
        if self._is_supervised:
            raise ValueError(
                "update would lose the targets of a supervised fit. Fit all rows again."
            )
        if self._is_supervised is None:
            warnings.warn(
                "This model was stored before it could say whether its fit had targets. If it had, "
                "update loses them: fit all rows again.",
                stacklevel=2,
            )
        if (
            name_of(self.metric) != fitted.metric.name
            or self.n_components != self.embedding_.shape[1]
        ):
            raise ValueError(
                "update needs the metric and n_components of the fit. Fit all rows again."
            )
        with self._refitting():
            new = self._read(X.detach() if isinstance(X, Tensor) else X, self._device, is_fit=False)
            old, dtype = (
                fitted.module.rows,
                torch.promote_types(fitted.module.rows.dtype, new.dtype),
            )
            rows = torch.cat([old.to(dtype), new.to(dtype)])
            points = torch.cat([fitted.module.embedding, fitted.points_of(new)[0]])
            earlier = Earlier(
                as_positions(points, fitted.module.output_metric), len(new) / len(rows)
            )
            self._fit_rows(
                rows.coalesce() if rows.is_sparse else rows, None, self.embedding_, earlier
            )
        return self

    def __mul__(self, other: "UMAP") -> "UMAP":
        """A layout of the same rows, in which neighbours are those of both models."""
        return self._combined(other, "intersection")

    def __add__(self, other: "UMAP") -> "UMAP":
        """A layout of the same rows, in which neighbours are those of either model."""
        return self._combined(other, "union")

    def __sub__(self, other: "UMAP") -> "UMAP":
        """A layout of the same rows, in which neighbours are those of this model alone."""
        return self._combined(other, "difference")

    @property
    def rad_orig_(self) -> ArrayLike:
        return self._radii_of(0)

    @property
    def rad_emb_(self) -> ArrayLike:
        return self._radii_of(1)

    def to_module(self) -> UMAPTransform:
        """`transform` as a scriptable module of its own, differentiable in its input."""
        fitted = self._current_map()
        if fitted.metric.function is not None:
            raise ValueError("to_module needs a metric that has a name, got a function")
        return copy.deepcopy(fitted.module)

    @classmethod
    def load(
        cls: type[Self],
        path: FilePath,
        device: str | torch.device | None = None,
        metric: Callable[..., Any] | None = None,
    ) -> Self:
        """Reads what `save` wrote: to `device`, or to the fit's device, or else to the CPU.

        A file holds no code, so a `metric` that was a function must be given again.
        """
        return cls._load(path, device) if metric is None else cls._load(path, device, metric=metric)

    def _fit_differentiably(self, X: Tensor, y: ArrayLike) -> Tensor:
        graph, seed = self._fit(X, y)
        if not (is_differentiated(X) or is_learned(graph.metric, self)):
            return torch.clone(self.embedding_)
        records = torch.is_grad_enabled()
        with self._applying(X), torch.set_grad_enabled(records):
            data = self._read(X, self._device, is_fit=False)
            fitted = self.embedding_.to(self._device)
            return with_gradient(fitted, X, data, graph, self, seed).to(X.device)

    def _read(
        self, data: ArrayLike, device: torch.device, is_fit: bool
    ) -> "Tensor | sparse.csr_matrix":
        rows = None if is_fit else self._fitted_map().module.rows
        name = name_of(self.metric) if is_fit else self._fitted_map().metric.name
        if name == "precomputed":
            matrix = read_distances(data, device)
            if is_fit and matrix.shape[0] != matrix.shape[1]:
                raise ValueError(
                    f"X must be square with metric='precomputed', got shape {list(matrix.shape)}"
                )
            self._check_features(data, is_fit)
            return matrix
        dtype = None if rows is None else torch.promote_types(rows.dtype, torch.float32)
        if (is_sparse(data) and takes_sparse_rows(name)) if rows is None else rows.is_sparse:
            matrix = read_sparse_rows(data, device, dtype)
        else:
            matrix = read_rows(data, device, copy=is_fit, dtype=dtype)
        self._check_features(data, is_fit)
        return rows_for(matrix, name)

    def _embed(self, data: ArrayLike, request: FitRequest) -> tuple[Tensor, TrainingGraph]:
        n, space = data.shape[0], OUTPUT_METRICS[self.output_metric]
        earlier = request.earlier
        init = read_start(self, n, request.device) if earlier is None else earlier.positions
        graph = build_graph(data, request.target, self, request.device)
        is_stray, is_outside = graph.strays(), graph.vertices < 0
        # Asked now, so that the host need not wait for the layout.
        has_strays = bool(is_stray.any())
        has_outsiders = len(graph.rows) < n and bool(is_outside.any())
        if isinstance(init, Tensor) and space != "euclidean":
            start = init[graph.rows].float()
        else:
            start = start_positions(init, graph, int(self.n_components), request.seed)
            start = wrapped(start) if space == "haversine" else start
        radii = None
        if self.densmap or self.output_dens:
            radii = local_radii(graph.neighbors.distances, *plain_graph(graph.neighbors, self))
        points = lay_out(
            start,
            graph.edges,
            is_stray,
            self,
            request.seed,
            radii if self.densmap else None,
            None if earlier is None else earlier.new_share,
        )
        self._map = FittedMap.of(data, graph, points, (request.a, request.b), reach_of(self), space)
        module = self._map.module
        if has_outsiders:
            outsiders = take_rows(module.rows, is_outside.nonzero()[:, 0])
            module.embedding[is_outside] = self._map.points_of(outsiders)[0]
        if has_strays or has_outsiders:
            warn_of_strays(graph, is_stray, "so they are set apart around the others")
        self._is_supervised, self._radii = request.target is not None, None
        if radii is not None and self.output_dens:
            both = torch.stack(
                [radii.float(), radii_in(points, graph.neighbors.indices.shape[1])], 1
            )
            self._radii = gather_neighbors(both, graph.vertices[:, None], math.nan)[:, 0]
        return as_positions(module.embedding, space), graph

    def _combined(self, other: object, operation: str) -> "UMAP":
        if not isinstance(other, UMAP):
            raise TypeError(f"a UMAP can be combined only with another, got {type(other).__name__}")
        check_is_fitted(self)
        check_is_fitted(other)
        n, device = self._graph.n, self._device
        if other._graph.n != n:
            raise ValueError(
                f"both models must be fitted on the same rows, got {n} and {other._graph.n}"
            )
        result: UMAP = clone(self).set_params(densmap=False, output_dens=False)
        if self.target_metric == CALLABLE:
            result.set_params(target_metric=Options.target_metric, target_metric_kwds=None)
        with result._refitting():
            seed = draw_seed(self.random_state)
            first, second = (model._even_graph(device, seed) for model in (self, other))
            edges, positions = lay_out_both(first, second, n, operation, result, seed)
        result._device, result._graph = device, RowGraph(edges, n)
        result.n_features_in_ = self.n_features_in_
        result._map, result._radii, result._is_supervised = None, None, False
        result.embedding_ = like(self.embedding_, positions)
        return result

    def _even_graph(self, device: torch.device, seed: int) -> FuzzyGraph:
        edges = FuzzyGraph(*(part.to(device) for part in self._graph.edges))
        if self._map is None:
            return edges
        is_vertex = self._map.module.is_vertex.to(device)
        return with_copies_linked(edges, is_vertex, int(self.n_neighbors), seed)

    def _radii_of(self, column: int) -> ArrayLike:
        check_is_fitted(self)
        if self._radii is None:
            raise AttributeError("rad_orig_ and rad_emb_ need a fit with output_dens=True")
        return like(self.embedding_, self._radii[:, column].clone())

    def _fitted_map(self) -> FittedMap:
        check_is_fitted(self)
        if self._map is None:
            raise ValueError(
                "a combination of models has no training rows, and only its embedding_ and graph_"
            )
        return self._map

    def _current_map(self) -> FittedMap:
        fitted = self._fitted_map()
        module, space = fitted.module, fitted.module.output_metric
        edited = edited_positions(self.embedding_, as_positions(module.embedding, space))
        return (
            fitted
            if edited is None
            else replace(fitted, module=module._moved_to(as_points(edited, space)))
        )

    def _place(self, data: ArrayLike) -> "Tensor | sparse.csr_matrix":
        fitted = self._current_map()
        if self.transform_mode == "graph":
            return fitted.memberships_of(
                data, int(self.n_neighbors), float(self.local_connectivity)
            )
        points, strays = fitted.points_of(data)
        if strays > 0:
            warnings.warn(
                f"{strays} of the rows have no real neighbour, so they are set apart around the "
                "training rows",
                stacklevel=2,
            )
        positions = as_positions(points, fitted.module.output_metric)
        if is_differentiated(data) and not is_differentiated(positions):
            return without_gradient(positions, data, obstacle_in(fitted.metric, data) or "here")
        return positions

    def _model_state(self, for_file: bool) -> dict[str, Any]:
        state = {} if self._map is None else self._map.state()
        state |= {"radii": self._radii, "is_supervised": self._is_supervised}
        return {
            name: for_storage(value, for_file) if isinstance(value, Tensor) else value
            for name, value in state.items()
        }

    def _restore_model(self, state: dict[str, Any]) -> None:
        is_before_format_3 = "radii" not in state
        self._radii, self._is_supervised = (
            state.pop("radii", None),
            state.pop("is_supervised", None),
        )
        self._map = None
        if not state:
            return
        module = module_from(state).to(self._device)
        metric = Metric(module.metric, module.p, module.whitening)
        if module.metric == CALLABLE:
            if not callable(self.metric):
                raise ValueError("the model's metric was a function: give it to load as `metric`")
            metric = Metric.read(self.metric, self.metric_kwds, module.rows)
        self._map = FittedMap(module, metric)
        if is_before_format_3:
            module._migrate_residuals()
