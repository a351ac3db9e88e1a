"""Queries go to every rank, each searches its shard, and the results come back to be merged."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_knn import neighbors
from torch_knn.distributed._team import Group, Report, Team
from torch_knn.index import GraphIndex, IVFIndex
from torch_knn.neighbors import Neighbors

# From everyone's queries and their groups.
ShardSearch = Callable[[Tensor, Tensor | None], Neighbors]


def _describe_queries(
    team: Team, report: Report, name: str, query: Tensor, group: Tensor | None, k: int
) -> None:
    team.check_rows(name, query, "[..., rows, columns]")
    if not isinstance(k, int) and not hasattr(k, "__index__"):
        raise TypeError(f"k must be an integer, got {k!r}")
    if k < 0:
        raise ValueError(f"k must be at least 0, got {k}")
    if group is not None:
        _check_group(group, query)
    report.common |= {
        "k": operator.index(k),
        f"the width of {name}": query.shape[-1],
        f"the dtype of {name}": str(query.dtype),
        f"the device type of {name}": query.device.type,
        "whether query_group is given": group is not None,
    }
    report.counts.append(query.shape[:-1].numel())
    report.wants_gradient = query.requires_grad


def _check_group(group: Tensor, query: Tensor) -> None:
    if not isinstance(group, Tensor) or group.dtype not in (torch.int64, torch.int32):
        came = getattr(group, "dtype", type(group).__name__)
        raise TypeError(f"query_group must be a tensor of int64 or int32, got {came}")
    rows = query.shape[:-1]
    fits = 1 <= group.dim() <= len(rows) and group.shape[-1] == rows[-1]
    if not fits or any(
        a not in (1, b) for a, b in zip(group.shape[::-1], rows[::-1], strict=False)
    ):
        raise ValueError(
            f"query_group must have one entry for each row of query (shape {list(rows)}), "
            f"got {list(group.shape)}"
        )
    if group.device != query.device or group.layout != torch.strided:
        raise ValueError(
            f"query_group must be dense and on {query.device}, got {group.layout} on {group.device}"
        )


def _describe_metric(report: Report, metric: str, p: float) -> None:
    report.common |= {"metric": str(metric), "p": float(p)}


def _search_shards(
    team: Team,
    query: Tensor,
    group: Tensor | None,
    k: int,
    search_shard: ShardSearch,
    *rows: Tensor,
) -> Neighbors:
    """Follows a step whose counts are each rank's queries, and then the rows that it numbers.

    `rows` are what else `search_shard` is differentiable in.
    """
    counts, first_row = team.counts(0), sum(team.counts(1)[: team.rank])
    own = [counts[team.rank]] * team.size
    queries = team.gather(query.flatten(0, -2), counts, *rows)
    if group is not None:
        group = team.gather(group.long().expand(query.shape[:-1]).flatten(), counts)
    with team.step() as report:
        distances, indices = search_shard(queries, group)
        indices = indices.where(indices < 0, indices + first_row)
        report.common["the dtype of the distances"] = str(distances.dtype)
        report.wants_gradient = distances.requires_grad or queries.requires_grad
    distances = team.exchange(distances, counts, own, queries)
    indices = team.exchange(indices, counts, own)
    distances, indices = neighbors.merge_neighbors(
        list(distances.split(own)), list(indices.split(own)), k
    )
    shape = (*query.shape[:-1], k)
    return Neighbors(distances.reshape(shape), indices.reshape(shape))


def knn(
    query: Tensor,
    corpus_shard: Tensor,
    k: int,
    metric: str = "euclidean",
    p: float = 2.0,
    corpus_mask: Tensor | None = None,
    query_group: Tensor | None = None,
    corpus_group: Tensor | None = None,
    process_group: Group = None,
    same_group: bool = False,
) -> Neighbors:
    """Finds the k nearest rows of this rank's queries in the shards of all ranks, exactly.

    The result is that of :func:`torch_knn.knn` on the whole corpus, ties included. All ranks must
    call it together, with the same k, metric, width and query dtype.

    Args:
        query: This rank's queries, `[..., n, d]`.
        corpus_shard: This rank's rows of the corpus, `[m, d]`.
        k: The number of neighbours for each query.
        metric: The name of the distance, as in :func:`torch_knn.knn`.
        p: The exponent of the `"minkowski"` metric.
        corpus_mask: Which rows of this rank's shard take part, `[m]`.
        query_group: The group of each of this rank's queries, `[..., n]`, as in
            :func:`torch_knn.knn`.
        corpus_group: The group of each row of this rank's shard, `[m]`.
        process_group: The ranks that share the corpus. By default it is the default group.
        same_group: If true, a query searches only the rows of its own group, instead of skipping
            them.

    Returns:
        A :class:`~torch_knn.Neighbors` tuple of distances and global indices, both `[..., n, k]`.
        The distances are differentiable in the queries and in all shards.

    Raises:
        RuntimeError: On all ranks, if any rank has a bad argument or its search fails.
    """
    team = Team("knn", process_group, query)
    with team.step() as report:
        _describe_queries(team, report, "query", query, query_group, k)
        _describe_metric(report, metric, p)
        team.check_rows("corpus_shard", corpus_shard, "[rows, columns]", 2)
        report.common["same_group"] = bool(same_group)
        report.counts.append(len(corpus_shard))

    def search_shard(queries: Tensor, groups: Tensor | None) -> Neighbors:
        return neighbors.knn(
            queries,
            corpus_shard,
            k,
            metric,
            p,
            corpus_mask=corpus_mask,
            query_group=groups,
            corpus_group=corpus_group,
            same_group=same_group,
        )

    return _search_shards(team, query, query_group, k, search_shard, corpus_shard)


def knn_graph(
    x_shard: Tensor,
    k: int,
    metric: str = "euclidean",
    p: float = 2.0,
    process_group: Group = None,
) -> Neighbors:
    """Finds the k nearest other rows of this rank's rows in the shards of all ranks, exactly.

    The result is this rank's part of :func:`torch_knn.knn_graph` on all rows. All ranks must call
    it together, with the same k, metric, width and dtype.

    Args:
        x_shard: This rank's rows, `[n, d]`.
        k: The number of neighbours for each row.
        metric: The name of the distance, as in :func:`torch_knn.knn`.
        p: The exponent of the `"minkowski"` metric.
        process_group: The ranks that share the rows. By default it is the default group.

    Returns:
        A :class:`~torch_knn.Neighbors` tuple of distances and global indices, both `[n, k]`. The
        distances are differentiable in all shards.

    Raises:
        RuntimeError: On all ranks, if any rank has a bad argument or its search fails.
    """
    team = Team("knn_graph", process_group, x_shard)
    with team.step() as report:
        team.check_rows("x_shard", x_shard, "[rows, columns]", 2)
        _describe_queries(team, report, "x_shard", x_shard, None, k)
        _describe_metric(report, metric, p)
        report.counts.append(len(x_shard))
    first_row = sum(team.counts(1)[: team.rank])

    def search_shard(queries: Tensor, _: Tensor | None) -> Neighbors:
        distances, indices = neighbors.knn(queries, x_shard, k + 1, metric, p)
        own = torch.arange(len(queries), device=queries.device).unsqueeze(1) - first_row
        return Neighbors(distances, indices.where(indices != own, -1))

    return _search_shards(team, x_shard, None, k, search_shard)


def search(
    index_shard: IVFIndex | GraphIndex,
    query: Tensor,
    k: int,
    process_group: Group = None,
    **search_options: Any,  # noqa: ANN401
) -> Neighbors:
    """Searches the indexes of all ranks for this rank's queries, and merges the results.

    All ranks must call it together, with indexes of the same class and metric, and with the same k,
    width and query dtype.

    Args:
        index_shard: This rank's index. An :class:`~torch_knn.IVFIndex` must hold global ids that no
            other rank has, so build each with its own `ids`. A :class:`~torch_knn.GraphIndex` has
            no ids, so its rows count in rank order.
        query: This rank's queries, `[..., n, d]`.
        k: The number of neighbours for each query.
        process_group: The ranks that share the corpus. By default it is the default group.
        **search_options: Further arguments for the `search` method of this rank's index. Only
            `query_group` is treated differently, since it describes this rank's queries and travels
            with them. For an `IVFIndex`, `corpus`, `corpus_mask` and `corpus_group` are indexed by
            global id.

    Returns:
        A :class:`~torch_knn.Neighbors` tuple of distances and global ids, both `[..., n, k]`.

    Raises:
        RuntimeError: On all ranks, if any rank has a bad argument or its search fails, or if the
            shards were all built with the default ids.
    """
    team, group = Team("search", process_group, query), search_options.pop("query_group", None)
    with team.step() as report:
        if not isinstance(index_shard, IVFIndex | GraphIndex):
            raise TypeError(
                f"index_shard must be an IVFIndex or a GraphIndex, got {type(index_shard).__name__}"
            )
        _describe_queries(team, report, "query", query, group, k)
        has_ids = isinstance(index_shard, IVFIndex)
        report.common |= {
            "the class of index_shard": "IVFIndex" if has_ids else "GraphIndex",
            "the metric of index_shard": index_shard.metric,
            "same_group": bool(search_options.get("same_group")),
        }
        size = len(index_shard)
        report.counts += (
            [0, size, index_shard.next_id] if isinstance(index_shard, IVFIndex) else [size]
        )
        rows = [] if search_options.get("corpus") is None else [search_options["corpus"]]
        for corpus in rows:
            team.check_rows("corpus", corpus, "[rows, columns]", 2)
    if has_ids and sum(team.counts(2)) > max(team.counts(3)):
        raise RuntimeError(
            f"index_shard must hold ids that no other rank has, got {sum(team.counts(2))} rows in "
            f"all with ids below {max(team.counts(3))}. Build each with its own `ids`."
        )

    def search_shard(queries: Tensor, groups: Tensor | None) -> Neighbors:
        options = search_options if groups is None else search_options | {"query_group": groups}
        return index_shard.search(queries, k, **options)

    return _search_shards(team, query, group, k, search_shard, *rows)
