"""Searches in standard operators: all distances, and then ONNX's TopK, which is stable."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_knn._onnx.distances import column_distances, pairwise_distance
from torch_knn._onnx.tracing import (
    cannot_export,
    constant,
    has_any,
    is_broken,
    positions,
    working_dtype,
)

Found = tuple[Tensor, Tensor]


def _first(values: Tensor, k: int, largest: bool) -> Found:
    """By (value, column), skipping NaN. An infinite value is found, and so precedes padding."""
    if k == 0:  # TopK refuses it.
        return values[..., :0], values[..., :0].long()
    signed = pad(-values if largest else values, (0, k), value=math.nan)
    most = constant(torch.finfo(values.dtype).max, values)
    keys = torch.where(signed > most, most, signed).masked_fill(signed.isnan(), math.inf)
    columns = keys.topk(k, largest=False).indices
    chosen = signed.gather(-1, columns)
    is_padding = chosen.isnan()
    chosen = chosen.masked_fill(is_padding, math.inf)
    return -chosen if largest else chosen, columns.masked_fill(is_padding, -1)


def _diagonal(matrix: Tensor) -> Tensor:
    return positions(matrix, -2).unsqueeze(1) == positions(matrix, -1)


def _items(rows: Tensor, ptr: Tensor) -> Tensor:
    """`[n, 1]`: each row's item, or -1."""
    passed = (positions(rows, 0).unsqueeze(1) >= ptr.long()).long().sum(1, keepdim=True)
    return (passed - 1).masked_fill(passed == ptr.shape[0], -1)


def _is_bad(rows: Tensor, ptr: Tensor) -> Tensor:
    ends = ptr.long()
    return has_any((ends < 0) | (ends > rows.shape[0])) | has_any(ends[1:] < ends[:-1])


def knn(
    query: Tensor,
    corpus: Tensor,
    k: int,
    metric: str = "euclidean",
    p: float = 2.0,
    query_ptr: Tensor | None = None,
    corpus_ptr: Tensor | None = None,
    query_mask: Tensor | None = None,
    corpus_mask: Tensor | None = None,
    query_group: Tensor | None = None,
    corpus_group: Tensor | None = None,
    same_group: bool = False,
    largest: bool = False,
    *,
    excludes_self: bool = False,
) -> Found:
    matrix = pairwise_distance(query, corpus, metric, p)
    has_failed = is_broken(query)
    left_out = [_diagonal(matrix)] if excludes_self else []
    if query_ptr is not None and corpus_ptr is not None:
        items = _items(query, query_ptr)
        left_out += [items < 0, items != _items(corpus, corpus_ptr).transpose(0, 1)]
        is_bad = _is_bad(query, query_ptr) | _is_bad(corpus, corpus_ptr)
        left_out.append(is_bad)
        has_failed = (has_failed & (items >= 0)) | is_bad
    if query_mask is not None:
        left_out.append(~query_mask.unsqueeze(-1))
        has_failed = has_failed & query_mask.unsqueeze(-1)
    if corpus_mask is not None:
        left_out.append(~corpus_mask.unsqueeze(-2))
    if query_group is not None and corpus_group is not None:
        groups = query_group.long().unsqueeze(-1)
        is_same = (groups == corpus_group.long().unsqueeze(-2)) & (groups >= 0)
        left_out.append(~is_same if same_group else is_same)
    for is_out in left_out:
        matrix = matrix.masked_fill(is_out, math.nan)
    distances, indices = _first(matrix, k, largest)
    return distances.masked_fill(has_failed, math.nan), indices


def knn_graph(
    x: Tensor,
    k: int,
    metric: str = "euclidean",
    p: float = 2.0,
    ptr: Tensor | None = None,
    mask: Tensor | None = None,
    group: Tensor | None = None,
    same_group: bool = False,
    include_self: bool = False,
    method: str = "exact",
    seed: int = 0,
) -> Found:
    if method not in ("exact", "auto"):
        raise cannot_export(f"knn_graph with method={method!r}")
    labels = (ptr, ptr, mask, mask, group, group)
    return knn(x, x, k, metric, p, *labels, same_group, excludes_self=not include_self)


def _within(found: Found, r: float) -> Found:
    distances, indices = found
    is_far = distances > constant(r, distances)
    return distances.masked_fill(is_far, math.inf), indices.masked_fill(is_far, -1)


def radius(query: Tensor, corpus: Tensor, r: float, *rest: Any) -> Found:  # noqa: ANN401
    return _within(knn(query, corpus, *rest), r)


def radius_graph(
    x: Tensor,
    r: float,
    k: int,
    metric: str = "euclidean",
    p: float = 2.0,
    ptr: Tensor | None = None,
    mask: Tensor | None = None,
    include_self: bool = False,
) -> Found:
    return _within(knn_graph(x, k, metric, p, ptr, mask, include_self=include_self), r)


def select_k(
    values: Tensor,
    k: int,
    largest: bool = False,
    exclude_diagonal: bool = False,
    lengths: Tensor | None = None,
) -> Found:
    if not values.is_floating_point():
        raise cannot_export("select_k of integers")
    matrix = values.to(working_dtype(values))
    if exclude_diagonal:
        matrix = matrix.masked_fill(_diagonal(matrix), math.nan)
    if lengths is not None:
        matrix = matrix.masked_fill(positions(matrix, -1) >= lengths.long().unsqueeze(-1), math.nan)
    chosen, columns = _first(matrix, k, largest)
    if lengths is not None:
        is_bad = (lengths.long() < 0) | (lengths.long() > values.shape[-1])
        chosen = chosen.masked_fill(is_bad.unsqueeze(-1), math.nan)
    return chosen.to(values.dtype), columns


def merge_neighbors(
    distances: list[Tensor], indices: list[Tensor], k: int, largest: bool = False
) -> Found:
    values, rows = torch.cat(distances, -1), torch.cat([part.long() for part in indices], -1)
    rows, order = rows.sort(-1)
    ordered = values.to(working_dtype(values)).gather(-1, order)
    chosen, places = _first(ordered.masked_fill(rows < 0, math.nan), k, largest)
    merged = pad(rows, (1, 0), value=-1).gather(-1, places + 1)
    has_failed = has_any((ordered.isnan() & (rows < 0)) | (rows < -1))
    chosen = chosen.masked_fill(has_failed, math.nan)
    return chosen.to(values.dtype), merged.masked_fill(has_failed, -1)


def column_search(
    query: Tensor, corpus: Tensor, k: int, metric: str, corpus_mask: Tensor | None
) -> Found:
    matrix = column_distances(query, corpus, metric)
    if corpus_mask is not None:
        matrix = matrix.masked_fill(~corpus_mask, math.nan)
    return _first(matrix, k, largest=False)
