"""Neighbours' values in standard operators. As on a GPU, a bad index gives NaN."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_knn._onnx.tracing import cannot_export, has_any, row_numbers, working_dtype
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
    fillers = torch.tensor(fills, dtype=values.dtype, device=values.device).unsqueeze(1)
    table = torch.cat([fillers.expand(2, values.shape[-1]), values.flatten(0, -2)])
    rows = valid + 2
    if values.dim() > 2:
        rows = rows + row_numbers(values)[..., :1].sum(-1)[..., None, None]
    rows = torch.where(valid < 0, (indices == -1).long(), rows)
    return torch.embedding(table, rows)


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
        return (total if reduce == "sum" else total / counts.clamp_min(1)).to(values.dtype)
    signed = (terms if reduce == "max" else -terms).masked_fill(is_padding, -math.inf)
    best = pad(signed, (0, 0, 0, 1), value=-math.inf).amax(-2)
    # ONNX leaves open what its maximum does with NaN.
    best = best.masked_fill(has_any(signed.isnan().transpose(-1, -2)).squeeze(-1), math.nan)
    return (best if reduce == "max" else -best).masked_fill(counts == 0, 0).to(values.dtype)


def to_edge_index(indices: Tensor, corpus_size: int | None = None) -> Tensor:
    if corpus_size is not None and indices.dim() > 2 and is_tracing():
        # The trace would hold the example's size.
        raise cannot_export("to_edge_index of a batch with a corpus_size by tracing (dynamo=False)")
    items = indices.unsqueeze(0).flatten(0, -3).long()
    item, query, rank = (items >= 0).nonzero().unbind(1)
    n = items.shape[1]
    neighbors = items[item, query, rank] + item * (n if corpus_size is None else corpus_size)
    return torch.stack([neighbors, query + item * n])
