"""The parameters `metric` and `metric_kwds`, and the searches that they stand for."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_knn._inputs import ArrayLike, for_metric, is_differentiated
from torch_knn._metrics import SPARSE_METRICS, no_rows
from torch_knn.neighbors import Neighbors, knn_graph
from torch_knn.umap import _distances
from torch_knn.umap._callables import Function
from torch_knn.umap._neighbors import without_self

# The name of any metric that is a function.
CALLABLE = "callable"

_ADDED = ("hellinger", "braycurtis", "canberra", "dice", "haversine", "seuclidean", "mahalanobis")
_ALIASES = {"taxicab": "manhattan", "standardised_euclidean": "seuclidean"}
_ALIASES |= dict.fromkeys(("linf", "linfty", "linfinity"), "chebyshev")
_APPROXIMATED = ("euclidean", "l2", "sqeuclidean", "cosine", "correlation")
# Under umap-learn's names and SciPy's. At most one may be given.
_SETTINGS = {"minkowski": ("p",), "seuclidean": ("sigma", "V"), "mahalanobis": ("vinv", "VI", "V")}
_CHUNK_VALUES = 2**24
# Keeps a correlation matrix invertible if some columns follow from others.
_RIDGE = 1e-10


def name_of(metric: object) -> str:
    return _ALIASES.get(metric, metric) if isinstance(metric, str) else CALLABLE


def takes_sparse_rows(name: str) -> bool:
    return name in SPARSE_METRICS or name == "dice"


def check_metric(metric: object, settings: object, parameter: str = "metric") -> None:
    """Everything that can be checked without the data."""
    if not (isinstance(metric, str) or callable(metric)):
        raise ValueError(f"{parameter} must be a name or a function, got {metric!r}")
    name = name_of(metric)
    if metric == CALLABLE:
        raise ValueError(f"{parameter} was a function, which a file cannot hold: set it again")
    if name == "inner_product":
        raise ValueError(
            f"{parameter} must be a distance for UMAP, got 'inner_product'. Try 'cosine'."
        )
    if isinstance(metric, str) and name not in (*_ADDED, "precomputed"):
        try:
            knn_graph(no_rows(name), 1, name)
        except RuntimeError as error:
            reason = str(error).replace("metric", parameter, 1).replace(" inner_product,", "")
            others = "precomputed" if parameter == "metric" else "categorical, ordinal"
            raise ValueError(
                f"{reason}. UMAP also takes {', '.join(_ADDED)}, {others} and functions."
            ) from None
    if settings is None:
        return
    if not isinstance(settings, Mapping):
        raise ValueError(f"{parameter}_kwds must be a dict, got {settings!r}")
    known = _SETTINGS.get(name, ())
    if name != CALLABLE and (len(settings) > 1 or set(settings) - set(known)):
        allowed = f"only {' or '.join(known)}" if known else "nothing"
        raise ValueError(
            f"{parameter}_kwds may hold {allowed} for {metric!r}, got {list(settings)}"
        )
    p = settings.get("p", 2)
    if name == "minkowski" and not (isinstance(p, Real) and float(p) >= 1):
        raise ValueError(f"{parameter}_kwds may hold only a p of at least 1, got {settings}")


def rows_for(rows: Tensor, name: str) -> Tensor:
    """Checked rows, as a search by that metric takes them."""
    if name == "haversine" and (rows.shape[1] != 2 or rows[:, 0].abs().max() > 1.571):
        raise ValueError(
            "The metric 'haversine' needs two columns, latitude and longitude in radians, got "
            f"{rows.shape[1]}, of which the first reaches {float(rows[:, 0].abs().max()):.4g}"
        )
    if name == "hamming" and ((rows != 0) & (rows != 1)).any():
        return rows
    return for_metric(rows, "jaccard" if name == "dice" else name)


def _read_setting(
    key: str, value: ArrayLike, shape: tuple[int, ...], device: torch.device
) -> Tensor:
    given = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value, np.float64))
    if given.shape != shape or not given.isfinite().all():
        raise ValueError(
            f"{key} in metric_kwds must hold finite numbers in shape {list(shape)}, got "
            f"{list(given.shape)}"
        )
    return given.to(device, torch.float64)


def _inverse_roots(variances: Tensor) -> Tensor:
    """A column that never varies counts for nothing."""
    return variances.masked_fill(variances == 0, torch.inf).rsqrt()


def _inverse_factor(covariance: Tensor) -> Tensor:
    scales = _inverse_roots(covariance.diagonal())
    identity = torch.eye(len(scales), dtype=scales.dtype, device=scales.device)
    lower, fault = torch.linalg.cholesky_ex(
        scales[:, None] * covariance * scales + _RIDGE * identity
    )
    if fault:
        raise ValueError(
            "V in metric_kwds must be a covariance matrix, got one that is not positive"
        )
    factor: Tensor = scales[:, None] * torch.linalg.solve_triangular(lower, identity, upper=False).T
    return factor


def _factor(precision: Tensor) -> Tensor:
    scales = _distances.root(precision.diagonal().abs())
    divisors = scales.masked_fill(scales == 0, 1)
    scaled = (precision + precision.T) / 2 / divisors[:, None] / divisors
    sizes = torch.linalg.eigvalsh(scaled.detach())
    if sizes[0] < -1e-5 * sizes[-1].abs():
        raise ValueError(
            "metric_kwds must hold an inverse covariance, got a matrix that is not positive"
        )
    # Eigenvectors would have no derivative at the identity, where a learned matrix starts.
    ridge = torch.diag((_RIDGE - 2 * sizes[0].clamp_max(0)).expand(len(scales)))
    factor: Tensor = scales[:, None] * torch.linalg.cholesky(scaled + ridge)
    return factor


def _whitening(name: str, settings: Mapping[str, Any], rows: Tensor) -> Tensor:
    """By default from the rows' own variances or covariance, as in SciPy."""
    width = rows.shape[1]
    # From this, a constant column is exactly 0.
    centre = rows.detach()[:: 1 + len(rows) // 256].sort(0).values.double()
    centre = centre[len(centre) // 2, None]
    key = next(iter(settings), None)
    if key is not None:
        given = _read_setting(
            key, settings[key], (width,) if name == "seuclidean" else (width, width), rows.device
        )
    else:
        centred = rows.double() - centre
        centred = centred - centred.mean(0)
        given = (centred.square().sum(0) if name == "seuclidean" else centred.T @ centred) / max(
            len(rows) - 1, 1
        )
    if name == "mahalanobis":
        return torch.cat(
            [centre, _factor(given) if key in ("vinv", "VI") else _inverse_factor(given)]
        )
    if (given < 0).any():
        raise ValueError(f"{key} in metric_kwds must hold variances, got {float(given.min())}")
    return torch.cat([centre, _inverse_roots(given)[None]])


@dataclass(frozen=True)
class Metric:
    name: str
    p: float = 2.0
    whitening: Tensor | None = None
    function: Function | None = None

    @classmethod
    def read(cls, metric: Any, settings: Mapping[str, Any] | None, rows: Tensor) -> "Metric":  # noqa: ANN401
        """From checked parameters. It is differentiable in the rows, where it depends on them."""
        name, settings = name_of(metric), settings or {}
        if name == CALLABLE:
            return cls(name, function=Function(metric, dict(settings), rows))
        if name in ("seuclidean", "mahalanobis"):
            return cls(name, whitening=_whitening(name, settings, rows))
        return cls(name, float(settings.get("p", 2)))

    def nearest(self, query: Tensor, rows: Tensor, k: int, mask: Tensor | None) -> Neighbors:
        if self.function is None:
            return _distances.nearest(
                query, rows, k, self.name, self.p, self.whitening, mask, is_differentiated(query)
            )
        distances, indices = self.function.nearest(query, rows, k, mask)
        if is_differentiated(query) and self.function.is_differentiable:
            distances = _distances.with_derivative_of(distances, self.between(query, rows, indices))
        return Neighbors(distances, indices)

    def graph(
        self, rows: Tensor, k: int, mask: Tensor | None = None, prefers_descent: bool = False
    ) -> Neighbors:
        """It is exact where the metric has no approximate method."""
        if self.function is not None or _distances.is_by_columns(self.name, rows, rows):
            own = torch.arange(len(rows), device=rows.device)
            return without_self(self.nearest(rows, rows, k + 1, mask), own, k)
        name = _distances.searched_as(self.name, rows)
        descends = prefers_descent and name in _APPROXIMATED and not rows.is_sparse
        distances, indices = knn_graph(
            _distances.mapped(rows, self.name, self.whitening),
            k,
            name,
            self.p,
            mask=mask,
            method="nndescent" if descends else "auto",
        )
        return Neighbors(_distances.unmapped(distances, self.name, rows), indices)

    def between(self, query: Tensor, rows: Tensor, indices: Tensor) -> Tensor:
        if self.function is not None:
            return self.function.between(query, rows, indices)
        settings = self.name, self.p, self.whitening
        if not _distances.is_by_columns(self.name, query, rows):
            return _distances.between(query, rows, indices, *settings)
        size = max(1, _CHUNK_VALUES // max(1, indices.shape[1] * rows.shape[1]))
        chunks = zip(query.split(size), indices.split(size), strict=True)
        return torch.cat(
            [_distances.between(part, rows, chosen, *settings) for part, chosen in chunks]
        )
