"""Distances in standard operators, as accurate as the kernels'."""

import math
from collections.abc import Callable, Iterator
from functools import reduce

import torch
from torch import Tensor

from torch_knn._onnx.gathering import gather_neighbors, valid_indices
from torch_knn._onnx.tracing import (
    constant,
    is_broken,
    row_numbers,
    traced_width,
    working_dtype,
)

# Differences are taken of so many columns at a time, which bounds their memory.
_BLOCK_COLUMNS = 16
# A float64 product form errs by about width * 2**-53 of the squared norms. Above width times this
# share of them, that is within a few roundings of a float32 square.
_NEAR_SHARE = 2.0**-30
# A cosine distance below this is the rounding of a product of unit rows, which stands for 0.
_ROUNDING = 2.0**-47

_EXPONENTS = {"euclidean": 2, "l2": 2, "sqeuclidean": 2, "chebyshev": math.inf}
_EXPONENTS |= {"manhattan": 1, "l1": 1, "cityblock": 1}
_PRODUCT_METRICS = ("inner_product", "cosine", "correlation", "hamming", "jaccard")

Blocks = Callable[[], Iterator[tuple[Tensor, Tensor]]]


def _blocks(rows: Tensor) -> list[Tensor]:
    """The last one is open, so that they cover rows of any width."""
    starts = list(range(0, traced_width(rows) or 1, _BLOCK_COLUMNS))
    return [rows[..., start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]


def _all_pairs(x: Tensor, y: Tensor) -> Blocks:
    return lambda: zip(_blocks(x.unsqueeze(-2)), _blocks(y.unsqueeze(-3)), strict=True)


def _sum_terms(blocks: Blocks, term: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    return reduce(torch.add, (term(a, b).sum(-1) for a, b in blocks()))


def _sum_squares(blocks: Blocks) -> Tensor:
    return _sum_terms(blocks, lambda a, b: (gaps := a - b) * gaps)


def _by_differences(blocks: Blocks, metric: str, p: float) -> Tensor:
    exponent = _EXPONENTS.get(metric, p)
    if exponent == 2:
        return _sum_squares(blocks) if metric == "sqeuclidean" else _sum_squares(blocks).sqrt()
    if exponent == 1:
        return _sum_terms(blocks, lambda a, b: (a - b).abs())
    largest = reduce(torch.maximum, ((a - b).abs().amax(-1) for a, b in blocks()))
    if exponent == math.inf:
        return largest
    # In units of the largest difference, no power overflows.
    unit = largest.masked_fill(largest == 0, 1).unsqueeze(-1)
    total = _sum_terms(blocks, lambda a, b: ((a - b).abs() / unit).pow(constant(p, unit)))
    return total.pow(constant(1 / p, unit)) * largest


def _squared_norms(rows: Tensor) -> Tensor:
    return (rows * rows).sum(-1, keepdim=True)


def _for_products(given: Tensor, metric: str) -> Tensor:
    rows = given.double()
    if metric == "correlation":
        # Measuring from the first value makes a constant row exactly zero.
        rows = rows - rows[..., :1]
        rows = rows - rows.mean(-1, keepdim=True)
    if metric not in ("cosine", "correlation"):
        return rows
    norms = _squared_norms(rows).sqrt()
    return rows / norms.masked_fill(norms == 0, 1)


def _by_products(x: Tensor, y: Tensor, metric: str) -> Tensor:
    x, y = _for_products(x, metric), _for_products(y, metric)
    products = x @ y.transpose(-1, -2)
    if metric == "inner_product":
        return -products
    if metric in ("cosine", "correlation"):
        return (1 - products).clamp_max(2).masked_fill(1 - products < _ROUNDING, 0)
    either = _squared_norms(x) + _squared_norms(y).transpose(-1, -2) - products
    columns = torch.ones_like(x).sum(-1, keepdim=True) if metric == "hamming" else either
    return (either - products) / columns.clamp_min(1)


def _squares_of_wide_rows(x: Tensor, y: Tensor) -> Tensor:
    """By a float64 product, and by differences for the pairs that are too near for it."""
    wide_x, wide_y = x.double(), y.double()
    norms = _squared_norms(wide_x) + _squared_norms(wide_y).transpose(-1, -2)
    squares = norms - 2 * (wide_x @ wide_y.transpose(-1, -2))
    width = torch.ones_like(wide_x).sum(-1, keepdim=True)
    near = (squares < norms * (_NEAR_SHARE * width)).nonzero().unbind(1)
    in_x = row_numbers(x).expand(squares.shape[:-1])[near[:-1]]
    in_y = row_numbers(y).expand(*squares.shape[:-2], squares.shape[-1])[(*near[:-2], near[-1])]
    firsts = (block.index_select(0, in_x) for block in _blocks(x.flatten(0, -2)))
    seconds = (block.index_select(0, in_y) for block in _blocks(y.flatten(0, -2)))
    return squares.float().index_put(near, _sum_squares(lambda: zip(firsts, seconds, strict=True)))


def pairwise_distance(
    x: Tensor, y: Tensor | None = None, metric: str = "euclidean", p: float = 2.0
) -> Tensor:
    y = x if y is None else y
    dtype = working_dtype(x, y)
    is_wide = (traced_width(x) or math.inf) > _BLOCK_COLUMNS
    if metric in _PRODUCT_METRICS:
        distances = _by_products(x, y, metric).to(dtype)
    elif is_wide and dtype == torch.float32 and _EXPONENTS.get(metric, p) == 2:
        squares = _squares_of_wide_rows(x.float(), y.float())
        distances = squares if metric == "sqeuclidean" else squares.sqrt()
    else:
        distances = _by_differences(_all_pairs(x.to(dtype), y.to(dtype)), metric, p)
    return distances.masked_fill(is_broken(x) | is_broken(y).transpose(-1, -2), math.nan)


def neighbor_distance(
    query: Tensor, corpus: Tensor, indices: Tensor, metric: str = "euclidean", p: float = 2.0
) -> Tensor:
    dtype = working_dtype(query, corpus)
    own, others = query.to(dtype).unsqueeze(-2), gather_neighbors(corpus, indices).to(dtype)
    if metric in _PRODUCT_METRICS:
        distances = _by_products(own, others, metric).squeeze(-2).to(dtype)
    else:
        distances = _by_differences(lambda: iter([(own, others)]), metric, p)
    is_outside = valid_indices(indices, corpus.shape[-2]) != indices
    has_failed = is_broken(query) | is_broken(others).squeeze(-1) | is_outside
    return distances.masked_fill(indices == -1, math.inf).masked_fill(has_failed, math.nan)


def column_distances(x: Tensor, y: Tensor, metric: str) -> Tensor:
    """Under the metrics that only UMAP has."""
    blocks = _all_pairs(x, y)

    def share(part: Tensor, whole: Tensor) -> Tensor:
        return part / whole.masked_fill(part == 0, 1)

    if metric == "hamming":
        distances = _sum_terms(blocks, lambda a, b: (a != b).to(x.dtype)) / x.shape[1]
    elif metric == "canberra":
        distances = _sum_terms(blocks, lambda a, b: share((a - b).abs(), a.abs() + b.abs()))
    else:
        wholes = _sum_terms(blocks, lambda a, b: (a + b).abs())
        distances = share(_by_differences(blocks, "manhattan", 1), wholes)
    return distances.masked_fill(is_broken(x) | is_broken(y).transpose(0, 1), math.nan)
