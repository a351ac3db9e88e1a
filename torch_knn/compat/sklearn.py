"""Drop-in replacements for scikit-learn's unsupervised neighbour estimators."""

import math
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from torch_knn._inputs import ArrayLike, choose_device
from torch_knn.compat._fitted import FittedRows

__all__ = ["KNeighborsTransformer", "NearestNeighbors"]

Array = NDArray[Any]
Graph = Any
"""CSR: a SciPy matrix, or an array where scikit-learn's `sparse_interface` says so."""

AnySearch = TypeVar("AnySearch", bound="_Search")

_ALGORITHMS = ("auto", "ball_tree", "kd_tree", "brute")
_MODES = ("connectivity", "distance")


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")


def _checked_count(n_neighbors: object) -> int:
    if not isinstance(n_neighbors, Integral) or int(n_neighbors) < 1:
        raise ValueError(f"n_neighbors must be an integer of at least 1, got {n_neighbors!r}")
    return int(n_neighbors)


def _checked_radius(radius: object) -> float:
    if not (isinstance(radius, Real) and float(radius) >= 0):
        raise ValueError(f"radius must be a number of at least 0, got {radius!r}")
    return float(radius)


def _by_row(values: Array, offsets: Array) -> Array:
    rows = np.empty(len(offsets) - 1, dtype=object)
    for row in range(len(rows)):
        rows[row] = values[offsets[row] : offsets[row + 1]]
    return rows


class _Search(BaseEstimator):  # type: ignore[misc]
    n_neighbors: int | None
    algorithm: str
    metric: str
    p: float | None
    metric_params: dict[str, Any] | None
    method: str
    device: str | torch.device | None

    def fit(self: AnySearch, X: ArrayLike, y: object = None) -> AnySearch:
        """Stores a copy of the rows to search, on the estimator's device.

        Sparse rows stay sparse if the metric allows it and `method` is `"exact"` or `"auto"`.
        Otherwise they are made dense, as they also are if a sixteenth or more of their values are
        stored. Input that float32 cannot hold exactly is searched in float64, which is far slower
        on a GPU, so cast it to float32 if you can.

        Args:
            X: The rows, `[m, d]`, as an array, a DataFrame, a sparse matrix or a tensor. With
                `metric="precomputed"`, it is their dense matrix of distances, `[m, m]`.
            y: Ignored.

        Returns:
            The estimator itself.
        """
        self._check_parameters()
        metric, parameters = self._effective_metric()
        device = choose_device(self.device, X)
        fitted = FittedRows(X, device, metric, parameters.get("p", 2.0), self.method)
        validate_data(self, X, skip_check_array=True)
        self._fitted = fitted
        self.effective_metric_, self.effective_metric_params_ = metric, parameters
        self.n_samples_fit_ = len(fitted.rows)
        return self

    def kneighbors(
        self, X: ArrayLike = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> tuple[Array, Array] | Array:
        """Finds the nearest fitted rows of each query.

        Args:
            X: The queries, `[n, d]`, or with `metric="precomputed"` their distances to the m fitted
                rows, `[n, m]`. By default the queries are the fitted rows, and a row is then not
                its own neighbour.
            n_neighbors: The number of neighbours for each query. By default it is the estimator's
                own.
            return_distance: If false, returns only the indices.

        Returns:
            A pair of NumPy arrays `[n, n_neighbors]`, which hold the float64 distances and the
            indices, nearest first.

        Raises:
            ValueError: If there are too few fitted rows for `n_neighbors`.
        """
        distances, indices = self._nearest(X, n_neighbors)
        return (distances, indices) if return_distance else indices

    def kneighbors_graph(
        self, X: ArrayLike = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> Graph:
        """Finds the nearest fitted rows of each query, and returns them as a sparse matrix.

        Args:
            X: The queries, as in :meth:`kneighbors`.
            n_neighbors: The number of neighbours for each query. By default it is the estimator's
                own.
            mode: With `"connectivity"`, the entries are ones. With `"distance"`, they are the
                distances.

        Returns:
            A SciPy CSR matrix `[n, n_samples_fit_]`. Each row stores its entries nearest first.
        """
        _check_choice("mode", mode, _MODES)
        return self._regular_graph(*self._nearest(X, n_neighbors), mode)

    def _check_parameters(self) -> None:
        _check_choice("algorithm", self.algorithm, _ALGORITHMS)
        if self.n_neighbors is not None:
            _checked_count(self.n_neighbors)

    def _effective_metric(self) -> tuple[str, dict[str, float]]:
        parameters = dict(self.metric_params or {})
        p = parameters.pop("p", self.p)
        if unsupported := [name for name, value in parameters.items() if value is not None]:
            raise ValueError(f"metric_params supports only 'p', got {unsupported}")
        if not isinstance(self.metric, str):
            raise ValueError(f"metric must be a name, got {self.metric!r}")
        if self.metric not in ("minkowski", "p"):
            return "chebyshev" if self.metric == "infinity" else self.metric, {}
        if not isinstance(p, Real):
            raise ValueError(f"p must be a number for the metric minkowski, got {p!r}")
        named = {1: "manhattan", 2: "euclidean", math.inf: "chebyshev"}.get(float(p))
        return (named, {}) if named else ("minkowski", {"p": float(p)})

    def _queries(self, X: ArrayLike) -> Tensor | None:
        check_is_fitted(self)
        self._fitted.move_to(None if self.device is None else choose_device(self.device, None))
        if X is None:
            return None
        queries = self._fitted.read(X)
        validate_data(self, X, skip_check_array=True, reset=False)
        return queries

    def _nearest(
        self, X: ArrayLike, n_neighbors: int | None, include_self: bool = False
    ) -> tuple[Array, Array]:
        queries = self._queries(X)
        k = _checked_count(self.n_neighbors if n_neighbors is None else n_neighbors)
        lacks_self = queries is None and not include_self
        if k + lacks_self > self.n_samples_fit_:
            raise ValueError(
                f"Expected n_neighbors {'<' if lacks_self else '<='} n_samples_fit, but "
                f"n_neighbors = {k}, n_samples_fit = {self.n_samples_fit_}, "
                f"n_samples = {self.n_samples_fit_ if queries is None else len(queries)}"
            )
        distances, indices = self._fitted.nearest(queries, k, include_self)
        return distances.double().cpu().numpy(), indices.cpu().numpy()

    def _graph(self, distances: Array, indices: Array, offsets: Array, mode: str) -> Graph:
        values = distances if mode == "distance" else np.ones_like(distances)
        wants_array = get_config().get("sparse_interface") == "sparray"
        return (sparse.csr_array if wants_array else sparse.csr_matrix)(
            (values, indices, offsets), shape=(len(offsets) - 1, self.n_samples_fit_)
        )

    def _regular_graph(self, distances: Array, indices: Array, mode: str) -> Graph:
        offsets = np.arange(len(indices) + 1) * indices.shape[1]
        return self._graph(distances.ravel(), indices.ravel(), offsets, mode)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == "precomputed"
        tags.input_tags.sparse = not tags.input_tags.pairwise
        return tags


class NearestNeighbors(_Search):
    """A drop-in replacement for `sklearn.neighbors.NearestNeighbors`.

    It has two more parameters, `method` and `device`. Its results are NumPy arrays and SciPy
    matrices, with float64 distances.

    Args:
        n_neighbors: The default number of neighbours for :meth:`kneighbors`.
        radius: The default radius for :meth:`radius_neighbors`.
        algorithm: Has no effect.
        leaf_size: Has no effect.
        metric: Any metric of :func:`~torch_knn.knn`, or `"precomputed"` for a dense matrix of
            distances. Functions are not supported, and `"hamming"` takes only values of 0 and 1.
        p: The exponent of the `"minkowski"` metric, which is at least 1.
        metric_params: Further settings of the metric. Only `p` is supported, and weights are not.
        n_jobs: Has no effect.
        method: The method of :func:`~torch_knn.knn_graph` by which the nearest neighbours of the
            fitted rows themselves are found, when no `X` is given. New rows and radii are always
            searched exactly.
        device: Where the rows are kept and searched. By default it is the device of `X` if that is
            a tensor, and otherwise the GPU if there is one. A pickled estimator also opens on a
            machine without a GPU.

    Attributes:
        effective_metric_: The name of the metric in use. `"minkowski"` with a `p` of 1, 2 or
            infinity becomes `"manhattan"`, `"euclidean"` or `"chebyshev"`.
        effective_metric_params_: The settings of that metric, as a dict.
        n_samples_fit_: The number of fitted rows.
        n_features_in_: The number of columns of the fitted rows.
        feature_names_in_: The names of those columns. It exists only if `X` had names for them, as
            a DataFrame does.
    """

    def __init__(
        self,
        *,
        n_neighbors: int | None = 5,
        radius: float | None = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: str = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        method: str = "exact",
        device: str | torch.device | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.radius = radius
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.method = method
        self.device = device

    def radius_neighbors(
        self,
        X: ArrayLike = None,
        radius: float | None = None,
        return_distance: bool = True,
        sort_results: bool = False,
    ) -> tuple[Array, Array] | Array:
        """Finds all fitted rows within a radius of each query.

        Args:
            X: The queries, as in :meth:`kneighbors`.
            radius: The greatest distance of a neighbour, as one number. By default it is the
                estimator's own. Distances are compared with it in float64, and a row at exactly
                this distance is included.
            return_distance: If false, returns only the indices.
            sort_results: Has no effect, since the neighbours always come nearest first.

        Returns:
            A pair of NumPy object arrays `[n]`. For each query, the first holds an array of
            distances and the second an array of indices.
        """
        distances, indices, offsets = self._within(X, radius)
        rows = _by_row(indices, offsets)
        return (_by_row(distances, offsets), rows) if return_distance else rows

    def radius_neighbors_graph(
        self,
        X: ArrayLike = None,
        radius: float | None = None,
        mode: str = "connectivity",
        sort_results: bool = False,
    ) -> Graph:
        """Finds all fitted rows within a radius of each query, as a sparse matrix.

        Args:
            X: The queries, as in :meth:`kneighbors`.
            radius: The greatest distance of a neighbour, as in :meth:`radius_neighbors`.
            mode: With `"connectivity"`, the entries are ones. With `"distance"`, they are the
                distances.
            sort_results: Has no effect, since each row always stores its entries nearest first.

        Returns:
            A SciPy CSR matrix `[n, n_samples_fit_]`.
        """
        _check_choice("mode", mode, _MODES)
        return self._graph(*self._within(X, radius), mode)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.radius is not None:
            _checked_radius(self.radius)

    def _within(self, X: ArrayLike, radius: float | None) -> tuple[Array, Array, Array]:
        queries = self._queries(X)
        r = _checked_radius(self.radius if radius is None else radius)
        distances, indices, counts = self._fitted.within(queries, r)
        return distances.double().numpy(), indices.numpy(), np.append(0, counts.numpy().cumsum())


class KNeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _Search):  # type: ignore[misc]
    """A drop-in replacement for `sklearn.neighbors.KNeighborsTransformer`.

    It turns rows into a sparse graph of their nearest neighbours. Use it in a pipeline before an
    estimator with `metric="precomputed"`, or as the `transformer` of `scanpy.pp.neighbors`.

    Args:
        mode: With `"distance"`, the graph's entries are distances. With `"connectivity"`, they are
            ones.
        n_neighbors: The number of neighbours for each row. A fitted row finds itself, so in
            `"distance"` mode each row of the graph has `n_neighbors + 1` entries.
        algorithm: Has no effect.
        leaf_size: Has no effect.
        metric: The name of the distance, as in :class:`NearestNeighbors`.
        p: The exponent of the `"minkowski"` metric, which is at least 1.
        metric_params: Further settings of the metric. Only `p` is supported.
        n_jobs: Has no effect.
        method: The method of :func:`~torch_knn.knn_graph` that :meth:`fit_transform` uses, as does
            :meth:`kneighbors` without `X`. New rows are always searched exactly.
        device: Where the rows are kept and searched, as in :class:`NearestNeighbors`.

    Attributes:
        effective_metric_: The name of the metric in use, as in :class:`NearestNeighbors`.
        effective_metric_params_: The settings of that metric, as a dict.
        n_samples_fit_: The number of fitted rows.
        n_features_in_: The number of columns of the fitted rows.
        feature_names_in_: The names of those columns. It exists only if `X` had names for them, as
            a DataFrame does.
    """

    def __init__(
        self,
        *,
        mode: str = "distance",
        n_neighbors: int = 5,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: str = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        method: str = "exact",
        device: str | torch.device | None = None,
    ) -> None:
        self.mode = mode
        self.n_neighbors = n_neighbors
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.method = method
        self.device = device

    def transform(self, X: ArrayLike) -> Graph:
        """Computes the graph from new rows to their nearest fitted rows, exactly.

        Args:
            X: The new rows, `[n, d]`, or with `metric="precomputed"` their distances to the m
                fitted rows, `[n, m]`.

        Returns:
            A SciPy CSR matrix `[n, n_samples_fit_]`. Each row stores its entries nearest first.
        """
        if X is None:
            raise ValueError("X must be an array, got None")
        return self._transform(X)

    def fit_transform(self, X: ArrayLike, y: object = None) -> Graph:
        """Fits the rows of `X`, and computes their own graph of neighbours by `method`.

        Args:
            X: The rows, as in :meth:`fit`.
            y: Ignored.

        Returns:
            A SciPy CSR matrix `[n, n]`, in which a row counts as its own neighbour.
        """
        return self.fit(X)._transform(None)

    @property
    def _n_features_out(self) -> int:
        return self.n_samples_fit_

    def _check_parameters(self) -> None:
        super()._check_parameters()
        _check_choice("mode", self.mode, _MODES)

    def _transform(self, X: ArrayLike) -> Graph:
        k = _checked_count(self.n_neighbors) + (self.mode == "distance")
        return self._regular_graph(*self._nearest(X, k, include_self=True), self.mode)
