"""The graph of the training rows.

Copies of a row would fill its neighbour list and cut it off from the rest, so only the first is a
vertex. Nor is a row that its metric puts at a distance from itself, as cosine does a zero row.
"""

import math
import warnings
from dataclasses import dataclass

import torch
from scipy import sparse
from torch import Tensor

from torch_knn.neighbors import Neighbors, gather_neighbors, knn, knn_graph, neighbor_distance
from torch_knn.umap import _copies
from torch_knn.umap._labels import UNLABELLED
from torch_knn.umap._neighbors import nearest_entries, read_given_lists, without_self
from torch_knn.umap._options import Options, exponent_of, reach_of
from torch_knn.umap._precision import rounding_blurs
from torch_knn.umap.functional import FuzzyGraph, fuzzy_graph, supervise


@dataclass(frozen=True)
class TrainingGraph:
    data: "Tensor | sparse.csr_matrix"
    """As it was searched: in float64 only where float32 would have blurred it."""
    rows: Tensor
    """The row of each vertex."""
    vertices: Tensor
    """The vertex of each row, or -1."""
    neighbors: Neighbors
    """Among vertices, without self."""
    edges: FuzzyGraph
    """Among vertices."""

    def strays(self) -> Tensor:
        """Whether each vertex lacks any edge. The only vertex of a graph does not count."""
        ends = self.edges.edge_index.where(self.edges.weights > 0, -1).flatten()
        is_stray = torch.full((len(self.rows) + 1,), len(self.rows) > 1, device=ends.device)
        return is_stray.index_fill(0, ends + 1, False)[1:]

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


def _search(data: Tensor, k: int, options: Options, mask: Tensor | None = None) -> Neighbors:
    method = "nndescent" if options.force_approximation_algorithm else "auto"
    return knn_graph(data, k, options.metric, exponent_of(options), mask=mask, method=method)


def _search_precisely_enough(
    data: Tensor, k: int, options: Options, given: Neighbors | None
) -> tuple[Tensor, Neighbors]:
    """The rows in float32 unless that blurs them, and their neighbours unless those are given."""
    rounded = data.float() if data.is_floating_point() else data
    found = given or _search(rounded, k, options)
    if rounded is data or not rounding_blurs(
        data, rounded, found.indices, options.metric, exponent_of(options)
    ):
        return rounded, found
    return data, given or _search(data, k, options)


def _search_again(data: Tensor, options: Options, found: Neighbors, is_vertex: Tensor) -> None:
    """Refills the lists of vertices that name a row which is none."""
    names_other = ~gather_neighbors(is_vertex, found.indices, True).all(1)
    stale, k = (is_vertex & names_other).nonzero()[:, 0], found.indices.shape[1]
    if not len(stale):
        return
    if len(stale) > len(data) / 8 and options.metric != "precomputed":
        found.distances[:], found.indices[:] = _search(data, k, options, is_vertex)
        return
    if options.metric == "precomputed":
        fresh = nearest_entries(data[stale], k + 1, is_vertex)
    else:
        fresh = knn(
            data[stale], data, k + 1, options.metric, exponent_of(options), corpus_mask=is_vertex
        )
    found.distances[stale], found.indices[stale] = without_self(fresh, stale, k)


def _vertex_labels(labels: Tensor, vertices: Tensor, count: int) -> Tensor:
    """The label that a vertex's labelled rows agree on."""
    counts = (labels != UNLABELLED) & (vertices >= 0)
    least, greatest = (
        labels.new_full((count,), UNLABELLED).scatter_reduce(
            0, vertices[counts], labels[counts], reduction, include_self=False
        )
        for reduction in ("amin", "amax")
    )
    return least.where(least == greatest, UNLABELLED)


def _capped(k: int, most: int, reason: str) -> int:
    if k > most:
        warnings.warn(f"n_neighbors is capped from {k + 1} to {most + 1}: {reason}", stacklevel=2)
    return min(k, most)


def warn_of_strays(graph: TrainingGraph, is_stray: Tensor, outcome: str) -> None:
    rows = gather_neighbors(is_stray, graph.vertices[:, None], True)[:, 0].nonzero()[:, 0]
    if len(rows) > 0:
        named = ", ".join(map(str, rows[:10].tolist())) + ", ..." * (len(rows) > 10)
        warnings.warn(
            f"{len(rows)} of the rows have no real neighbour, {outcome}. They are rows {named}",
            stacklevel=2,
        )


def build_graph(
    data: "Tensor | sparse.csr_matrix",
    labels: Tensor | None,
    options: Options,
    device: torch.device,
) -> TrainingGraph:
    n, k = data.shape[0], int(options.n_neighbors) - 1
    p = exponent_of(options)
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
        data, found = _search_precisely_enough(data, min(k, n - 1), options, given)
        are_copies = _copies.by_features(data, options.metric, p) if given else None
        if given is None:
            has_place = neighbor_distance(data, data, own[:, None], options.metric, p)[:, 0] == 0

    is_matrix = options.metric == "precomputed" and isinstance(data, Tensor)
    suspects = _copies.with_lookalikes(found, data) if is_matrix else found
    originals = _copies.originals_of(suspects, are_copies)
    is_vertex = has_place & (originals == own)
    rows = is_vertex.nonzero()[:, 0]
    vertices = (is_vertex.cumsum(0) - 1)[originals].where(has_place, -1)
    if len(rows) < n:
        if can_search:
            _search_again(data, options, found, is_vertex)
        found = Neighbors(
            found.distances[rows], gather_neighbors(vertices, found.indices[rows], -1)
        )
    k = _capped(k, max(len(rows) - 1, 0), f"the number of distinct rows is {len(rows)}")
    found = Neighbors(found.distances[:, :k], found.indices[:, :k])

    distances = found.distances.where(found.distances < reach_of(options), math.inf)
    edge_index, weights = fuzzy_graph(
        distances, found.indices, float(options.local_connectivity), float(options.set_op_mix_ratio)
    )
    if labels is not None and (labels != UNLABELLED).any():
        labels = _vertex_labels(labels, vertices, len(rows))
        weights = supervise(edge_index, weights, labels, float(options.target_weight))
    return TrainingGraph(data, rows, vertices, found, FuzzyGraph(edge_index, weights.float()))
