"""Typed, scriptable wrappers of the operators for point clouds and graph libraries."""

import torch
from torch import Tensor


def farthest_points(
    x: Tensor,
    n_samples: int,
    ptr: Tensor | None = None,
    mask: Tensor | None = None,
    seed: int | None = None,
    random_start: bool = True,
) -> Tensor:
    """Indices of rows of `x` `[..., n, d]`, each the farthest from those before it.

    The result is `[..., n_samples]`, or with `ptr` `[items, n_samples]` of rows of the whole. It is
    padded with -1 where rows run out. The first is random; without a seed, each call draws one.
    Without `random_start`, it is the first row that takes part.
    """
    indices: Tensor = torch.ops.torch_knn.farthest_points(
        x, n_samples, ptr, mask, seed, random_start
    )
    return indices


def to_edge_index(indices: Tensor, corpus_size: int | None = None) -> Tensor:
    """Edges `[2, E]` from each neighbour in `indices` `[..., n, k]` to its query, without padding.

    Each batch item is offset by n queries and `corpus_size` neighbours, by default n too.
    """
    edges: Tensor = torch.ops.torch_knn.to_edge_index(indices, corpus_size)
    return edges


def batch_to_ptr(batch: Tensor, batch_size: int | None = None) -> Tensor:
    """The offsets `[batch_size + 1]` of a sorted vector of item numbers."""
    ptr: Tensor = torch.ops.torch_knn.batch_to_ptr(batch, batch_size)
    return ptr
