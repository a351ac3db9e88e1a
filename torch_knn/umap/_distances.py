"""Distances under every metric that UMAP has a name for. All of this is scriptable.

Most metrics that `knn` lacks are one of its own on mapped rows, up to a rising function.
"""

import math

import torch
from torch import Tensor

from torch_knn._onnx.elementwise import asin
from torch_knn.neighbors import Neighbors, gather_neighbors, knn, neighbor_distance


def root(values: Tensor) -> Tensor:
    """With a derivative of 0 at 0."""
    is_zero = values == 0
    return values.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)


def on_globe(rows: Tensor) -> Tensor:
    """Latitudes and longitudes as unit vectors."""
    latitude, longitude = rows.double().unbind(1)
    ring = latitude.cos()
    return torch.stack([ring * longitude.cos(), ring * longitude.sin(), latitude.sin()], 1)


def mapped(rows: Tensor, metric: str, whitening: Tensor | None) -> Tensor:
    """`whitening` holds a centre, and then a scale for each column or a matrix."""
    if whitening is not None:
        centred, rest = rows.double() - whitening[0], whitening[1:].double()
        return (centred * rest if metric == "seuclidean" else centred @ rest).to(rows.dtype)
    if metric == "haversine":
        return on_globe(rows)
    return root(rows) if metric == "hellinger" and not rows.is_sparse else rows


def searched_as(metric: str, rows: Tensor) -> str:
    """The metric of the mapped rows."""
    if metric in ("seuclidean", "mahalanobis", "haversine"):
        return "euclidean"
    if metric == "dice":
        return "jaccard"
    return "cosine" if metric == "hellinger" and not rows.is_sparse else metric


def unmapped(distances: Tensor, metric: str, rows: Tensor) -> Tensor:
    """The metric's own distances, from those of the mapped rows."""
    if metric not in ("haversine", "dice", "hellinger") or searched_as(metric, rows) == metric:
        return distances
    is_padding = distances == math.inf
    given = distances.masked_fill(is_padding, 0)
    if metric == "haversine":
        own = 2 * asin((given / 2).clamp_max(1 - 1e-16))
    else:
        own = given / (2 - given) if metric == "dice" else root(given.clamp_max(1))
    return own.masked_fill(is_padding, math.inf)


def is_by_columns(metric: str, query: Tensor, rows: Tensor) -> bool:
    """Whether no search of `knn`'s can stand in for it."""
    if metric == "hamming":
        return query.dtype != torch.bool or rows.dtype != torch.bool
    return metric in ("canberra", "braycurtis")


def _sum_columns(query: Tensor, others: Tensor, metric: str) -> Tensor:
    if metric == "hamming":
        return (query != others).to(query.dtype).mean(2)
    gaps = (query - others).abs()
    if metric == "canberra":
        return (gaps / (query.abs() + others.abs()).masked_fill(gaps == 0, 1)).sum(2)
    wholes = (query + others).abs().sum(2)
    return gaps.sum(2) / wholes.masked_fill(gaps.sum(2) == 0, 1)


def _floating(query: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    is_double = query.dtype == torch.float64 or rows.dtype == torch.float64
    return (query.double(), rows.double()) if is_double else (query.float(), rows.float())


def between(
    query: Tensor, rows: Tensor, indices: Tensor, metric: str, p: float, whitening: Tensor | None
) -> Tensor:
    """As `neighbor_distance`."""
    if is_by_columns(metric, query, rows):
        query, rows = _floating(query, rows)
        distances = _sum_columns(query[:, None], gather_neighbors(rows, indices), metric)
        return distances.masked_fill(indices < 0, math.inf)
    first, second = mapped(query, metric, whitening), mapped(rows, metric, whitening)
    distances = neighbor_distance(first, second, indices, searched_as(metric, rows), p)
    return unmapped(distances, metric, rows)


def with_derivative_of(values: Tensor, like: Tensor) -> Tensor:
    """`values` to the bit, with the derivative of `like` where that is finite."""
    return values + (like - like.detach()).masked_fill(~like.isfinite(), 0).to(values.dtype)


def nearest(
    query: Tensor,
    rows: Tensor,
    k: int,
    metric: str,
    p: float,
    whitening: Tensor | None,
    mask: Tensor | None,
    is_differentiated: bool = True,
) -> Neighbors:
    """As `knn`. Under some metrics, a derivative takes a copy of each query's neighbours."""
    if is_by_columns(metric, query, rows):
        query, rows = _floating(query, rows)
        distances, indices = torch.ops.torch_knn._umap_column_search(query, rows, k, metric, mask)
        if is_differentiated:
            distances = with_derivative_of(
                distances, between(query, rows, indices, metric, p, None)
            )
        return Neighbors(distances, indices)
    first, second = mapped(query, metric, whitening), mapped(rows, metric, whitening)
    distances, indices = knn(first, second, k, searched_as(metric, rows), p, corpus_mask=mask)
    return Neighbors(unmapped(distances, metric, rows), indices)
