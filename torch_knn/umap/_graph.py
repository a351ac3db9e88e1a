"""The graph of the training rows.

Copies of a row would fill its neighbour list and cut it off from the rest, so only the first is a
vertex. Nor is a row that its metric puts at a distance from itself, as cosine does a zero row.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from scipy import sparse
from torch import Tensor

from torch_knn._sparse_rows import is_nearly_dense, take_rows
from torch_knn.neighbors import Neighbors, gather_neighbors
from torch_knn.umap import _copies
from torch_knn.umap._metric import Metric, rows_for
from torch_knn.umap._neighbors import nearest_entries, read_given_lists, without_self
from torch_knn.umap._options import Options, reach_of
from torch_knn.umap._precision import rounding_blurs
from torch_knn.umap._strays import strays_of
from torch_knn.umap._targets import supervision_by
from torch_knn.umap.functional import FuzzyGraph, fuzzy_graph


@dataclass(frozen=True)
class TrainingGraph:
    data: "Tensor | sparse.csr_matrix"
    """As it was searched: in float64 only where float32 would have blurred it."""
    metric: Metric
    rows: Tensor
    """The row of each vertex."""
    vertices: Tensor
    """The vertex of each row, or -1."""
    neighbors: Neighbors
    """Among vertices, without self."""
    edges: FuzzyGraph
    """Among vertices."""
    weigh: Callable[[Tensor], FuzzyGraph]
    """From the neighbours' distances to `edges`, differentiably."""

    def strays(self) -> Tensor:
        return strays_of(self.edges, len(self.rows))

    def among_rows(self) -> FuzzyGraph:
        """The edges by row, and one of full weight from each copy to its original."""
        if len(self.rows) == len(self.vertices):
            return self.edges
        originals = gather_neighbors(self.rows, self.vertices[:, None], -1)[:, 0]
        own = torch.arange(len(originals), device=originals.device)
        copy_edges = torch.stack([originals, own])[:, (originals >= 0) & (originals != own)]
        return FuzzyGraph(
            torch.cat([gather_neighbors(self.rows, self.edges.edge_index, -1), copy_edges], 1),
            torch.cat([self.edges.weights, self.edges.weights.new_ones(copy_edges.shape[1])]),
        )


def _search(
    data: Tensor, k: int, metric: Metric, options: Options, mask: Tensor | None = None
) -> Neighbors:
    return metric.graph(data, k, mask, bool(options.force_approximation_algorithm))


def _search_precisely_enough(
    data: Tensor, k: int, metric: Metric, options: Options, given: Neighbors | None
) -> tuple[Tensor, Neighbors]:
    """The rows in float32 unless that blurs them, and their neighbours unless those are given."""
    gains = data.is_floating_point() and not data.is_sparse and metric.function is None
    rounded = data.float() if gains else data
    found = given or _search(rounded, k, metric, options)
    if rounded is data or not rounding_blurs(data, rounded, found.indices, metric):
        return rounded, found
    return data, given or _search(data, k, metric, options)


def _search_again(
    data: Tensor, metric: Metric, options: Options, found: Neighbors, is_vertex: Tensor
) -> None:
    """Refills the lists of vertices that name a row which is none."""
    names_other = ~gather_neighbors(is_vertex, found.indices, True).all(1)
    stale, k = (is_vertex & names_other).nonzero()[:, 0], found.indices.shape[1]
    if not len(stale):
        return
    if len(stale) > len(data) / 8 and metric.name != "precomputed":
        found.distances[:], found.indices[:] = _search(data, k, metric, options, is_vertex)
        return
    if metric.name == "precomputed":
        fresh = nearest_entries(data[stale], k + 1, is_vertex)
    else:
        fresh = metric.nearest(take_rows(data, stale), data, k + 1, is_vertex)
    found.distances[stale], found.indices[stale] = without_self(fresh, stale, k)


def plain_graph(found: Neighbors, options: Options) -> FuzzyGraph:
    """Before any target changes it."""
    distances = found.distances.where(found.distances < reach_of(options), math.inf)
    return fuzzy_graph(
        distances, found.indices, float(options.local_connectivity), float(options.set_op_mix_ratio)
    )


def _capped(k: int, most: int, reason: str) -> int:
    if k > most:
        warnings.warn(f"n_neighbors is capped from {k + 1} to {most + 1}: {reason}", stacklevel=2)
    return min(k, most)


def warn_of_strays(graph: TrainingGraph, is_stray: Tensor, outcome: str) -> None:
    rows = gather_neighbors(is_stray, graph.vertices[:, None], True)[:, 0].nonzero()[:, 0]
    if len(rows) > 0:
        named = ", ".join(map(str, rows[:10].tolist())) + ", ..." * (len(rows) > 10)
        warnings.warn(
            f"{len(rows)} of the rows have no real neighbour, {outcome}. A row's own copies do "
            f"not count. They are rows {named}",
            stacklevel=2,
        )


def build_graph(
    data: "Tensor | sparse.csr_matrix",
    target: Tensor | None,
    options: Options,
    device: torch.device,
) -> TrainingGraph:
    n, k = data.shape[0], int(options.n_neighbors) - 1
    metric = Metric.read(options.metric, options.metric_kwds, data)
    own = torch.arange(n, device=device)
    has_place = torch.ones_like(own, dtype=torch.bool)
    given = read_given_lists(options.precomputed_knn, n, device)
    can_search = given is None and isinstance(data, Tensor)
    if given is not None:
        others = int((given.indices != own[:, None]).sum(1).max())
        k = _capped(k, others, "precomputed_knn has no more")
        given = without_self(given, own, k)
    are_copies: _copies.AreCopies | None
    if options.metric == "precomputed":
        found = given or without_self(
            nearest_entries(data, min(k + 1, n), has_place), own, min(k, n - 1)
        )
        are_copies = (
            _copies.by_matrix(data) if isinstance(data, Tensor) else _copies.by_lists(found)
        )
    else:
        if is_nearly_dense(data):
            data = rows_for(data.to_dense(), metric.name)
        data, found = _search_precisely_enough(data, min(k, n - 1), metric, options, given)
        is_zero_proof = given is None and metric.function is None
        are_copies = None if is_zero_proof else _copies.by_features(data, metric)
        if is_zero_proof:
            has_place = metric.between(data, data, own[:, None])[:, 0] == 0

    is_matrix = options.metric == "precomputed" and isinstance(data, Tensor)
    suspects = _copies.with_lookalikes(found, data) if is_matrix else found
    originals = _copies.originals_of(suspects, are_copies)
    is_vertex = has_place & (originals == own)
    rows = is_vertex.nonzero()[:, 0]
    vertices = (is_vertex.cumsum(0) - 1)[originals].where(has_place, -1)
    if len(rows) < n:
        if can_search:
            _search_again(data, metric, options, found, is_vertex)
        found = Neighbors(
            found.distances[rows], gather_neighbors(vertices, found.indices[rows], -1)
        )
    k = _capped(k, max(len(rows) - 1, 0), f"the number of distinct rows is {len(rows)}")
    found = Neighbors(found.distances[:, :k], found.indices[:, :k])

    supervised = supervision_by(target, vertices, len(rows), options)

    def weigh(distances: Tensor) -> FuzzyGraph:
        return supervised(plain_graph(Neighbors(distances, found.indices), options))

    edge_index, weights = weigh(found.distances)
    edges = FuzzyGraph(edge_index, weights.float())
    return TrainingGraph(data, metric, rows, vertices, found, edges, weigh)
