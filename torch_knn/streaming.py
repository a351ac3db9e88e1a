"""Exact search of a corpus that comes in parts, and need not fit on the device."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from torch_knn.neighbors import Neighbors, knn, merge_neighbors, neighbor_distance


# The allocator caches blocks by stream, so a new one for each call would strand the last call's.
@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class _Loader:
    """Copies each part to a device, on CUDA while the part before it is searched."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.copies = _copy_stream(device) if device.type == "cuda" else None
        self.searched: torch.cuda.Event | None = None

    def load(self, part: Tensor) -> Tensor:
        if self.copies is None or not part.is_cpu:
            return part.to(self.device)
        searches = torch.cuda.current_stream(self.device)
        # Waiting for the search before the last leaves at most two parts on the device.
        if self.searched is not None:
            self.searched.synchronize()
        self.searched = searches.record_event()
        # This returns when the part has been read, so the caller may then refill its buffer.
        with torch.cuda.stream(self.copies):
            loaded = part.to(self.device)
        # For a part with gaps, a kernel is still putting the values in their places.
        searches.wait_stream(self.copies)
        loaded.record_stream(searches)
        return loaded


class _ChosenRows:
    """The distinct neighbours so far, from row `since` on: all that backward needs of the parts."""

    def __init__(self, part: Tensor, since: int, distances: Tensor) -> None:
        batch = part.shape[:-2]
        self.since = since
        self.items = torch.arange(batch.numel(), device=distances.device).view(*batch, 1, 1)
        self.keys = self.items.new_empty(0)
        self.rows = distances.new_empty((0, part.shape[-1]))

    def _keys_of(self, indices: Tensor) -> Tensor:
        return indices * self.items.numel() + self.items

    def update(self, indices: Tensor, part: Tensor, start: int) -> None:
        """`indices` are the neighbours now that `part`, from row `start` on, has been searched."""
        count = self.items.numel()
        keys = self._keys_of(indices)[indices >= self.since].unique()
        is_old = keys < start * count
        new = (keys[~is_old] - start * count).to(part.device)
        fresh = part.reshape(count, *part.shape[-2:])[new % count, new // count]
        kept = self.rows[torch.searchsorted(self.keys, keys[is_old])]
        self.keys, self.rows = keys, torch.cat([kept, fresh.to(kept)])

    def measure(self, query: Tensor, found: Neighbors, metric: str, p: float) -> Tensor:
        is_kept = found.indices >= self.since
        places = torch.searchsorted(self.keys, self._keys_of(found.indices)).where(is_kept, -1)
        return neighbor_distance(query, self.rows, places, metric, p).where(
            is_kept, found.distances
        )


def _search_part(
    query: Tensor, part: object, number: int, loader: _Loader, k: int, metric: str, p: float
) -> Neighbors:
    if not isinstance(part, Tensor):
        raise RuntimeError(f"chunks must hold tensors, got {type(part).__name__} as part {number}")
    try:
        return knn(query, loader.load(part), k, metric, p)
    except RuntimeError as error:
        error.args = (f"With part {number} of chunks as the corpus: {error}",)
        raise


def knn_streamed(
    query: Tensor, chunks: Iterable[Tensor], k: int, metric: str = "euclidean", p: float = 2.0
) -> Neighbors:
    """Finds the k nearest rows, exactly, in a corpus that comes in parts.

    The result is that of :func:`~torch_knn.knn` on the concatenated parts, ties included, but the
    corpus need not fit on the device. The search runs on the device of `query`. On a GPU, each part
    is copied from the host while the one before it is searched, so the device holds two parts at
    most.

    The distances are differentiable in `query` and in the parts. For that, the call keeps the
    distinct rows that are neighbours, up to `n * k * d` values, and waits for each search before
    the next copy. Use `torch.no_grad()` if you need no gradient.

    Args:
        query: The rows whose neighbours are wanted, `[..., n, d]`.
        chunks: An iterable of the parts, such as `corpus.split(rows)` or a generator. Each part is
            a tensor `[..., m_i, d]`, on the host or on a device. The parts must share their batch
            shape, and all or none must be float64. The iterable is read once, and may refill one
            buffer. Parts of some hundred MiB work well, and pinned ones are copied several times
            faster.
        k: The number of neighbours for each query.
        metric: The name of the distance, as in :func:`~torch_knn.knn`.
        p: The exponent of the `"minkowski"` metric.

    Returns:
        A :class:`~torch_knn.Neighbors` tuple of distances and indices, both `[..., n, k]`. The
        indices count through the parts in their order.
    """
    if isinstance(chunks, Tensor):
        raise RuntimeError(
            "chunks must be an iterable of parts, such as corpus.split(rows), got one tensor"
        )
    # A search of nothing checks the other arguments before a part is used up.
    nothing = query[..., :0, :] if isinstance(query, Tensor) and query.dim() > 1 else query
    best = knn(query, nothing, k, metric, p)
    loader, start, first, chosen = _Loader(query.device), 0, None, None
    for number, part in enumerate(chunks):
        with torch.no_grad():
            found = _search_part(query, part, number, loader, k, metric, p)
            kind = list(part.shape[:-2]), found.distances.dtype
            if first is None:
                first, best = kind, found
            elif kind == first:
                indices = found.indices.where(found.indices < 0, found.indices + start)
                best = merge_neighbors(
                    [best.distances, found.distances], [best.indices, indices], k
                )
            else:
                raise RuntimeError(
                    f"chunks must share one batch shape and working dtype, {first}, "
                    f"got {kind} in part {number}"
                )
        wants_gradient = torch.is_grad_enabled() and (query.requires_grad or part.requires_grad)
        if chosen is None and wants_gradient:
            chosen = _ChosenRows(part, start, best.distances)
        if chosen is not None:
            chosen.update(best.indices, part, start)
        start += part.shape[-2]
    return (
        best if chosen is None else Neighbors(chosen.measure(query, best, metric, p), best.indices)
    )
