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
from torch_knn.umap._labels import UNLABELLED
from torch_knn.umap._neighbors import nearest_entries, read_given_lists, without_self
from torch_knn.umap._options import Options, exponent_of
from torch_knn.umap.functional import FuzzyGraph, fuzzy_graph, supervise


@dataclass(frozen=True)
class TrainingGraph:
    rows: Tensor
    """The row of each vertex."""
    vertices: Tensor
    """The vertex of each row, or -1."""
    neighbors: Neighbors
    """Among vertices, without self."""
    edges: FuzzyGraph
    """Among vertices."""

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


def _originals(found: Neighbors, own: Tensor) -> Tensor:
    """For each row, the first that it is at distance 0 from."""
    originals = torch.cat([own[:, None], found.indices.where(found.distances == 0, len(own))], 1)
    originals = originals.amin(1)
    while not torch.equal(further := originals[originals], originals):
        originals = further
    return originals


def _search(data: Tensor, k: int, options: Options, mask: Tensor | None = None) -> Neighbors:
    method = "nndescent" if options.force_approximation_algorithm else "auto"
    return knn_graph(data, k, options.metric, exponent_of(options), mask=mask, method=method)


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
        found = without_self(given, own, k)
    elif options.metric == "precomputed":
        found = without_self(nearest_entries(data, min(k + 1, n), has_place), own, min(k, n - 1))
    else:
        has_place = neighbor_distance(data, data, own[:, None], options.metric, p)[:, 0] == 0
        found = _search(data, min(k, n - 1), options)

    originals = _originals(found, own)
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

    distances = found.distances
    if options.disconnection_distance is not None:
        distances = distances.where(distances < options.disconnection_distance, math.inf)
    edge_index, weights = fuzzy_graph(
        distances, found.indices, float(options.local_connectivity), float(options.set_op_mix_ratio)
    )
    if labels is not None and (labels != UNLABELLED).any():
        labels = _vertex_labels(labels, vertices, len(rows))
        weights = supervise(edge_index, weights, labels, float(options.target_weight))
    return TrainingGraph(rows, vertices, found, FuzzyGraph(edge_index, weights.float()))
