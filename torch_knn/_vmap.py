"""vmap rules for the private operators: the mapped dimension becomes a leading batch dimension."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

Dims = Sequence[int | None]

# Values of `Wanted` in csrc/ops/distance/distance.h.
_QUERY, _CORPUS, _BOTH = range(3)


_UNBATCHED = (
    "_approximate_graph",
    "_batch_to_ptr",
    "_edge_indices",
    "_farthest_points",
    "_first_within",
    "_ivf_rows",
    "_padded_pairs",
    "_umap_column_search",
    "_umap_equilibrium",
    "_umap_equilibrium_backward",
    "_umap_equilibrium_tangent",
    "_umap_fit",
    "_umap_loss",
    "_umap_loss_backward",
    "_umap_loss_pairs",
    "_umap_memberships",
    "_umap_memberships_backward",
    "_umap_mirrors",
    "_umap_sample_edges",
    "_unless",
    "kmeans",
    "umap_optimize_layout",
    "umap_spectral_init",
)


# Each item would have a result of another size.
_UNMAPPABLE = {
    "_all_pairs": "neighbor_list needs a capacity under vmap",
    "_range_search": "range_search cannot run under vmap. Use radius, which pads its result",
    "_radius_edges": "A search for edges cannot run under vmap. Use torch_knn.radius",
    "_farthest_by_counts": "fps cannot run under vmap. Use torch_knn.farthest_points",
}

# Where each has its `query_group`.
_INDEX_SEARCHES = {
    "_ivf_search": 8,
    "_ivf_choose": 7,
    "_ivf_choose_on_host": 7,
    "_graph_index_search": 7,
    "_graph_index_choose": 6,
}


class _Info(Protocol):
    batch_size: int


def _rank(tensor: Tensor, dim: int | None) -> int:
    return tensor.dim() - (dim is not None)


def _lead(tensor: Tensor, dim: int | None, rank: int, size: int | None = None) -> Tensor:
    """Gives `tensor` the mapped dimension, of `size` if given, and then `rank` more."""
    tensor = tensor.unsqueeze(0) if dim is None else tensor.movedim(dim, 0)
    tensor = tensor.reshape(tensor.shape[0], *[1] * (rank + 1 - tensor.dim()), *tensor.shape[1:])
    return tensor if size is None else tensor.expand(size, *tensor.shape[1:])


def _valid_indices(_: _Info, dims: Dims, indices: Tensor, rows: int) -> tuple[Tensor, int | None]:
    return torch.ops.torch_knn._valid_indices(indices, rows), dims[0]


def _select_rows(
    info: _Info, dims: Dims, table: Tensor, rows: Tensor, fillers: Tensor | None = None
) -> tuple[Tensor, int]:
    table, rows = _lead(table, dims[0], 2), _lead(rows, dims[1], 1, info.batch_size)
    items, length, width = table.shape
    flat = rows.clamp(0, length - 1) + torch.arange(items, device=rows.device)[:, None] * length
    if fillers is not None:
        flat = flat.where((rows >= 0) & (rows < length), -1)
        fillers = _lead(fillers, dims[2], 1, info.batch_size).flatten()
    # An empty batch leaves the table no row.
    table = table.flatten(0, 1) if items > 0 else table.new_empty(1, width)
    selected = torch.ops.torch_knn._select_rows(table, flat.flatten(), fillers)
    return selected.view(*rows.shape, width), 0


def _aggregate(
    name: str, info: _Info, dims: Dims, values: Tensor, *given: object
) -> tuple[Tensor | tuple[Tensor, ...], int]:
    """The mapped dimension joins the parts, or the queries if that spares a copy of the values."""
    is_shared = dims[0] is None and name != "_sum_choosers"
    place = int(is_shared)
    leading = [
        _lead(argument, dim, 3, info.batch_size) if isinstance(argument, Tensor) else argument
        for argument, dim in zip((values, *given), dims, strict=True)
    ]
    arguments = [
        argument.movedim(0, place).flatten(place, place + 1)
        if isinstance(argument, Tensor)
        else argument
        for argument in leading[place:]
    ]
    result = getattr(torch.ops.torch_knn, name)(*[values] * is_shared, *arguments)
    indices = leading[1]
    assert isinstance(indices, Tensor)
    sizes = info.batch_size, indices.size(1 + place)
    if isinstance(result, Tensor):
        return result.unflatten(place, sizes), place
    return tuple(part.unflatten(place, sizes) for part in result), place


def _centre_rows(_: _Info, dims: Dims, rows: Tensor) -> tuple[Tensor, int]:
    return torch.ops.torch_knn._centre_rows(_lead(rows, dims[0], _rank(rows, dims[0]))), 0


def _select(
    info: _Info,
    dims: Dims,
    values: Tensor,
    k: int,
    largest: bool,
    exclude_diagonal: bool,
    lengths: Tensor | None,
) -> tuple[Tensor, int]:
    rank = _rank(values, dims[0])
    lengths = None if lengths is None else _lead(lengths, dims[4], rank - 1)
    values = _lead(values, dims[0], rank, info.batch_size)
    return torch.ops.torch_knn._select_k(values, k, largest, exclude_diagonal, lengths), 0


def _picked(argument: Any, dim: Any, pick: Callable[[Tensor, int], Tensor]) -> object:  # noqa: ANN401
    if isinstance(argument, list):
        return [_picked(part, own, pick) for part, own in zip(argument, dim, strict=True)]
    return argument if dim is None else pick(argument, dim)


def _one_by_one(
    name: str,
    info: _Info,
    dims: Dims,
    *arguments: Any,  # noqa: ANN401
) -> tuple[Tensor | tuple[Tensor, ...], int]:
    """The rule for an operator that has no batch dimension."""

    def call(pick: Callable[[Tensor, int], Tensor]) -> tuple[Tensor, ...]:
        item = [_picked(a, d, pick) for a, d in zip(arguments, dims, strict=True)]
        result = getattr(torch.ops.torch_knn, name)(*item)
        return (result,) if isinstance(result, Tensor) else tuple(result)

    if info.batch_size == 0:
        # An item of zeros supplies the shapes.
        parts = tuple(part[None][:0] for part in call(lambda a, d: a.sum(d).to(a.dtype)))
    else:
        results = [call(partial(torch.select, index=i)) for i in range(info.batch_size)]
        parts = tuple(torch.stack(items) for items in zip(*results, strict=True))
    return parts[0] if len(parts) == 1 else parts, 0


def _refuse(message: str, *_: object) -> NoReturn:
    raise RuntimeError(message)


def _search(info: _Info, dims: Dims, *given: object) -> tuple[Tensor | tuple[Tensor, ...], int]:
    query, corpus, query_ptr = 0, 1, 5
    labels_of = {query: (7, 9), corpus: (8, 10)}
    arguments: list[Any] = list(given)
    # A ragged batch has no batch dimensions to add to, and rows would be copied to match labels.
    if arguments[query_ptr] is not None or any(
        dims[side] is None and dims[i] is not None for side in labels_of for i in labels_of[side]
    ):
        return _one_by_one("_knn_search", info, dims, *arguments)

    rank = max(_rank(arguments[side], dims[side]) for side in labels_of)
    for side, labels in labels_of.items():
        arguments[side] = _lead(arguments[side], dims[side], rank)
        for i in labels:
            if arguments[i] is not None:
                arguments[i] = _lead(arguments[i], dims[i], rank - 1)
    return torch.ops.torch_knn._knn_search(*arguments), 0


def _index_search(
    name: str, query_group: int, info: _Info, dims: Sequence[Any], *given: object
) -> tuple[Tensor | tuple[Tensor, ...], int]:
    query, index = 0, 1
    shared = [dim for i, dim in enumerate(dims) if i not in (query, index, query_group)]
    arguments: list[Any] = list(given)
    if any(dim is not None for dim in (*shared, *dims[index])):
        return _one_by_one(name, info, dims, *arguments)
    rank = _rank(arguments[query], dims[query])
    arguments[query] = _lead(arguments[query], dims[query], rank, info.batch_size)
    # Trailing arguments are left out where they have their defaults.
    if query_group < len(arguments) and arguments[query_group] is not None:
        arguments[query_group] = _lead(arguments[query_group], dims[query_group], rank - 1)
    return getattr(torch.ops.torch_knn, name)(*arguments), 0


def _lead_pairs(
    dims: Dims, query: Tensor, corpus: Tensor, indices: Tensor | None
) -> list[Tensor | None]:
    inputs = list(zip((query, corpus, indices), dims, strict=False))
    rank = max(_rank(tensor, dim) for tensor, dim in inputs if tensor is not None)
    return [None if tensor is None else _lead(tensor, dim, rank) for tensor, dim in inputs]


def _distance(
    _: _Info,
    dims: Dims,
    query: Tensor,
    corpus: Tensor,
    indices: Tensor | None,
    metric: str,
    p: float,
) -> tuple[Tensor, int]:
    leading = _lead_pairs(dims, query, corpus, indices)
    return torch.ops.torch_knn._neighbor_distance(*leading, metric, p), 0


def _nearest_listed(
    _: _Info, dims: Dims, query: Tensor, corpus: Tensor, listed: Tensor, k: int, metric: str
) -> tuple[tuple[Tensor, Tensor], int]:
    leading = _lead_pairs(dims, query, corpus, listed)
    return torch.ops.torch_knn._nearest_listed(*leading, k, metric), 0


def _gradients(
    info: _Info,
    dims: Dims,
    upstream: Tensor,
    query: Tensor,
    corpus: Tensor,
    indices: Tensor | None,
    distances: Tensor,
    metric: str,
    p: float,
    wanted: int,
) -> tuple[tuple[Tensor, ...], tuple[int | None, ...]]:
    size, rank = info.batch_size, _rank(upstream, dims[0])
    # An input whose gradient is wanted must not be broadcast, or the items' gradients would add.
    gradients = torch.ops.torch_knn._neighbor_distance_backward(
        _lead(upstream, dims[0], rank, size),
        _lead(query, dims[1], rank, None if wanted == _CORPUS else size),
        _lead(corpus, dims[2], rank, None if wanted == _QUERY else size),
        None if indices is None else _lead(indices, dims[3], rank, size),
        _lead(distances, dims[4], rank, size),
        metric,
        p,
        wanted,
    )
    ranks = _rank(query, dims[1]), _rank(corpus, dims[2])
    filled = wanted != _CORPUS, wanted in (_CORPUS, _BOTH)
    results = [
        gradient.reshape(size, *gradient.shape[-own_rank:]) if is_filled else gradient
        for gradient, own_rank, is_filled in zip(gradients, ranks, filled, strict=True)
    ]
    return tuple(results), tuple(0 if is_filled else None for is_filled in filled)


def _softmin(
    name: str, info: _Info, dims: Dims, *given: object
) -> tuple[Tensor | tuple[Tensor, ...], int | tuple[int | None, ...]]:
    query, corpus, temperature, query_ptr, states, wanted = 0, 1, 3, 5, 14, 15
    arguments: list[Any] = list(given)
    is_backward = len(arguments) > wanted
    filled = [bool(arguments[wanted] >> i & 1) for i in range(4)] if is_backward else [True] * 2
    # The items have one temperature and one gradient of it, and a shared corpus would be copied.
    if (
        arguments[query_ptr] is not None
        or dims[corpus] is None
        or dims[temperature] is not None
        or (is_backward and filled[temperature])
    ):
        return _one_by_one(name, info, dims, *arguments)
    rank = _rank(arguments[query], dims[query])
    ranks = {query: rank, corpus: rank, states: rank}
    for i, argument in enumerate(arguments):
        if isinstance(argument, Tensor) and i != temperature:
            arguments[i] = _lead(argument, dims[i], ranks.get(i, rank - 1), info.batch_size)
    results = getattr(torch.ops.torch_knn, name)(*arguments)
    return results, tuple(0 if is_filled else None for is_filled in filled)


def register_rules() -> None:
    torch.library.register_vmap("torch_knn::_valid_indices", _valid_indices)
    torch.library.register_vmap("torch_knn::_select_rows", _select_rows)
    torch.library.register_vmap("torch_knn::_knn_search", _search)
    for name, query_group in _INDEX_SEARCHES.items():
        torch.library.register_vmap(f"torch_knn::{name}", partial(_index_search, name, query_group))
    torch.library.register_vmap("torch_knn::_neighbor_distance", _distance)
    torch.library.register_vmap("torch_knn::_nearest_listed", _nearest_listed)
    torch.library.register_vmap("torch_knn::_neighbor_distance_backward", _gradients)
    torch.library.register_vmap("torch_knn::_centre_rows", _centre_rows)
    torch.library.register_vmap("torch_knn::_select_k", _select)
    for name in (
        "_sum_neighbors",
        "_average_neighbors",
        "_choose_neighbors",
        "_dot_neighbors",
        "_sum_choosers",
    ):
        torch.library.register_vmap(f"torch_knn::{name}", partial(_aggregate, name))
    for name in ("_softmin", "_softmin_backward"):
        torch.library.register_vmap(f"torch_knn::{name}", partial(_softmin, name))
    for name, message in _UNMAPPABLE.items():
        torch.library.register_vmap(f"torch_knn::{name}", partial(_refuse, message))
    for name in _UNBATCHED:
        torch.library.register_vmap(f"torch_knn::{name}", partial(_one_by_one, name))
