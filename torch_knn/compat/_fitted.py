"""The rows that a scikit-learn estimator was fitted on, and its searches of them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_knn import _sparse_rows, neighbors
from torch_knn._inputs import (
    ArrayLike,
    choose_device,
    for_metric,
    is_present,
    is_sparse,
    read_rows,
    read_sparse_rows,
)
from torch_knn._metrics import BINARY_METRICS, SPARSE_METRICS, no_rows
from torch_knn._storage import check_format
from torch_knn.neighbors import Neighbors

# A search for all rows within a radius starts with this k, and raises it for the full queries.
_FIRST_K = 32
_MOST_RESULTS = 2**24


def _dtype_for(data: ArrayLike) -> torch.dtype:
    """float32 where that holds the values exactly."""
    if isinstance(data, Tensor):
        is_narrow = data.dtype.itemsize <= 2 or data.dtype == torch.float32
    else:
        dtypes = list(data.dtypes) if hasattr(data, "columns") else [getattr(data, "dtype", None)]
        is_narrow = all(isinstance(d, np.dtype) and np.can_cast(d, np.float32) for d in dtypes)
    return torch.float32 if is_narrow else torch.float64


def _binary_distances(queries: Tensor, rows: Tensor, indices: Tensor, metric: str) -> Tensor:
    """In float64, from the number of columns that differ."""
    width = queries.shape[1]
    shares = neighbors.neighbor_distance(queries, rows, indices, "hamming")
    differing = (shares.double() * width).round()
    if metric == "hamming":
        # CUDA would multiply by the inverse of a plain number, which rounds differently.
        return differing / differing.new_tensor(width)
    ones = queries.sum(1, keepdim=True) + neighbors.gather_neighbors(rows.sum(1), indices)
    either = ((ones + differing) / 2).clamp_min(1)
    return differing / either.where(indices >= 0, 1)


class FittedRows:
    FORMAT = 2

    def __init__(
        self, data: ArrayLike, device: torch.device, metric: str, p: float, method: str
    ) -> None:
        self.metric, self.p, self.method = metric, p, method
        self.is_precomputed = metric == "precomputed"
        if self.is_precomputed and method != "exact":
            raise ValueError(f"method must be 'exact' for precomputed distances, got {method!r}")
        # The approximate methods need dense rows, and hellinger sparse ones.
        is_exact = method in ("exact", "auto")
        gains = is_sparse(data) and not _sparse_rows.is_nearly_dense(data)
        self.is_sparse = metric in SPARSE_METRICS and is_exact and (gains or metric == "hellinger")
        if not self.is_precomputed and not self.is_sparse:
            try:
                neighbors.knn_graph(no_rows(metric), 1, metric, p, method=method)
            except RuntimeError as error:
                raise ValueError(str(error)) from None
        self.device = device
        self.rows = self.read(data, copy=True)
        if self.is_precomputed and self.rows.shape[0] != self.rows.shape[1]:
            raise ValueError(f"X must be a square matrix of distances, got {list(self.rows.shape)}")

    def __getstate__(self) -> dict[str, Any]:
        rows = _sparse_rows.to_parts(self.rows) if self.is_sparse else self.rows.cpu().numpy()
        return vars(self) | {"rows": rows, "format": self.FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state.pop("format", None), self.FORMAT, "The pickled estimator")
        # Format 1 had only dense rows.
        self.is_sparse = isinstance(state["rows"], dict)
        restore = _sparse_rows.from_parts if self.is_sparse else torch.tensor
        vars(self).update(state, rows=restore(state["rows"]))
        if not is_present(self.device):
            self.device = choose_device(None, None)

    def move_to(self, device: torch.device | None) -> None:
        self.device = device or self.device
        self.rows = self.rows.to(self.device)

    def read(self, data: ArrayLike, copy: bool = False) -> Tensor:
        if self.is_precomputed and is_sparse(data):
            raise ValueError("Precomputed distances must be dense, got a sparse X")
        data = data.detach() if isinstance(data, Tensor) else data
        if self.is_sparse:
            return for_metric(read_sparse_rows(data, self.device, _dtype_for(data)), self.metric)
        rows = read_rows(data, self.device, copy=copy, dtype=_dtype_for(data))
        if self.is_precomputed and (rows < 0).any():
            raise ValueError("Negative values in data: X must hold precomputed distances")
        return for_metric(rows, self.metric)

    def nearest(self, queries: Tensor | None, k: int, include_self: bool) -> Neighbors:
        """Without queries, of the rows themselves."""
        if self.is_precomputed:
            matrix = self.rows if queries is None else queries
            return neighbors.select_k(matrix, k, False, queries is None and not include_self)
        if queries is not None:
            return neighbors.knn(queries, self.rows, k, self.metric, self.p)
        return neighbors.knn_graph(
            self.rows, k, self.metric, self.p, include_self=include_self, method=self.method
        )

    def within(self, queries: Tensor | None, r: float) -> tuple[Tensor, Tensor, Tensor]:
        """On the CPU: the distances and indices of all pairs, by query, and each query's count."""
        asked = self.rows if queries is None else queries
        parts = self._pairs_within(asked, torch.arange(len(asked), device=self.device), r, _FIRST_K)
        owners, distances, indices = (torch.cat(column) for column in zip(*parts, strict=True))
        order = owners.argsort(stable=True)
        if queries is None:
            order = order[(owners != indices)[order]]
        return distances[order], indices[order], owners[order].bincount(minlength=len(asked))

    def _widened(self, r: float) -> float:
        """Beyond the error of a float32 distance, which is relative but for the angles."""
        return r * (1 + 1e-4) + (1e-5 if self.metric in ("cosine", "correlation") else 0)

    def _measured_again(self, queries: Tensor, indices: Tensor) -> Neighbors:
        """In float64, in which scikit-learn compares with the radius."""
        used, places = indices.clamp_min(0).unique(return_inverse=True)
        rows, places = _sparse_rows.take_rows(self.rows, used), places.where(indices >= 0, -1)
        if self.metric in BINARY_METRICS and not self.is_sparse:
            distances = _binary_distances(queries, rows, places, self.metric)
        else:
            distances = neighbors.neighbor_distance(
                queries.double(), rows, places, self.metric, self.p
            )
        return neighbors.merge_neighbors([distances], [indices], indices.shape[1])

    def _pairs_within(
        self, queries: Tensor, pending: Tensor, r: float, k: int
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        k = min(k, len(self.rows))
        for owners in pending.split(max(_MOST_RESULTS // k, 1)):
            asked = _sparse_rows.take_rows(queries, owners)
            if self.is_precomputed:
                distances, indices = neighbors.select_k(asked, k)
                is_listed = distances <= r
            else:
                indices = neighbors.radius(
                    asked, self.rows, self._widened(r), k, self.metric, self.p
                ).indices
                is_listed = indices >= 0
                distances, indices = self._measured_again(asked, indices)
            is_full = is_listed[:, -1] & (k < len(self.rows))
            is_within = (distances <= r) & (indices >= 0)
            kept = (is_within & ~is_full.unsqueeze(1)).nonzero(as_tuple=True)
            yield owners[kept[0]].cpu(), distances[kept].cpu(), indices[kept].cpu()
            if is_full.any():
                yield from self._pairs_within(queries, owners[is_full], r, 8 * k)
