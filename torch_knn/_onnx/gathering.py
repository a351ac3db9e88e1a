"""Neighbours' values in standard operators. As on a GPU, a bad index gives NaN."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_knn._onnx.tracing import cannot_export, constant, has_any, row_numbers, working_dtype
from torch_knn._tracing import is_tracing


def valid_indices(indices: Tensor, rows: int) -> Tensor:
    wide = indices.long()
    return wide.masked_fill((wide < 0) | (wide >= rows), -1)


def gather_neighbors(values: Tensor, indices: Tensor, fill_value: float = 0) -> Tensor:
    if values.dim() == 1:
        return gather_neighbors(values.unsqueeze(1), indices, fill_value).squeeze(-1)
    valid = valid_indices(indices, values.shape[-2])
    # Two rows go before the values, for bad indices and for padding.
    fills = [math.nan if values.is_floating_point() else fill_value, fill_value]
    fillers = torch.stack([constant(fill, values) for fill in fills])
    table = torch.cat([fillers.expand(2, values.shape[-1]), values.flatten(0, -2)])
    rows = valid + 2
    if values.dim() > 2:
        rows = rows + row_numbers(values)[..., :1].sum(-1)[..., None, None]
    rows = torch.where(valid < 0, (indices == -1).long(), rows)
    return torch.embedding(table, rows)


def _greatest(terms: Tensor) -> Tensor:
    best = pad(terms, (0, 0, 0, 1), value=-math.inf).amax(-2)
    # ONNX leaves open what its maximum does with NaN.
    return best.masked_fill(has_any(terms.isnan().transpose(-1, -2)).squeeze(-1), math.nan)


def aggregate_neighbors(
    values: Tensor, indices: Tensor, weights: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    if values.dim() == 1:
        return aggregate_neighbors(values.unsqueeze(1), indices, weights, reduce).squeeze(-1)
    terms = gather_neighbors(values, indices).to(working_dtype(values))
    if weights is not None:
        terms = terms * weights.to(terms.dtype).unsqueeze(-1)
    is_padding = (indices == -1).unsqueeze(-1)
    counts = (~is_padding).to(terms.dtype).sum(-2)
    if reduce in ("sum", "mean"):
        total = terms.masked_fill(is_padding, 0).sum(-2)
        results = total if reduce == "sum" else total / counts.clamp_min(1)
    else:
        sign = 1 if reduce == "max" else -1
        best = _greatest((sign * terms).masked_fill(is_padding, -math.inf))
        results = (sign * best).masked_fill(counts == 0, 0)
    if weights is not None:
        has_failed = (counts == 0) & has_any(weights.to(terms.dtype).isnan())
        results = results.masked_fill(has_failed, math.nan)
    return results.to(values.dtype)


def to_edge_index(indices: Tensor, corpus_size: int | None = None) -> Tensor:
    if corpus_size is not None and indices.dim() > 2 and is_tracing():
        # The trace would hold the example's size.
        raise cannot_export("to_edge_index of a batch with a corpus_size by tracing (dynamo=False)")
    places = (indices != -1).nonzero().unbind(1)
    neighbors, queries = indices.long()[places], row_numbers(indices)[places[:-1]]
    if indices.dim() > 2:
        item, n = row_numbers(indices.sum(-1))[places[:-2]], indices.shape[-2]
        neighbors = neighbors + item * (n if corpus_size is None else corpus_size)
    return torch.stack([neighbors, queries])
