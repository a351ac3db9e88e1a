"""Positions for rows without any neighbour: outside the layout, and apart from one another.

Within it they would pass for members of a cluster, and side by side for a cluster of their own.
"""

import math

import torch
from torch import Tensor

from torch_knn._onnx.elementwise import frexp
from torch_knn.neighbors import Neighbors
from torch_knn.umap.functional import FuzzyGraph


def strays_of(edges: FuzzyGraph, count: int) -> Tensor:
    """Whether each vertex lacks any edge. The only vertex of a graph does not count."""
    ends = edges.edge_index.where(edges.weights > 0, -1).flatten()
    is_stray = torch.full((count + 1,), count > 1, device=ends.device)
    return is_stray.index_fill(0, ends + 1, False)[1:]


def _surroundings(
    embedding: Tensor, is_counted: Tensor, a: float, b: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The layout's centre, the distance from it at which strays begin, and the gap between them."""
    points = embedding.double()
    centre = (points * is_counted[:, None]).sum(0) / is_counted.sum().clamp_min(1)
    radius = ((points - centre).square().sum(1).sqrt() * is_counted).max()
    # At least thrice the distance at which two points are half similar.
    gap = (radius / 4).clamp_min(3 * a ** (-0.5 / b))
    return centre, radius + 2 * gap, gap


def _unit(vector: Tensor) -> Tensor:
    return vector / vector.square().sum().sqrt().clamp_min(1e-300)


def _directions(embedding: Tensor, is_counted: Tensor, centre: Tensor, angles: Tensor) -> Tensor:
    """In a plane that comes from the layout, so that it turns when the user turns the layout."""
    offsets = (embedding.double() - centre) * is_counted[:, None]
    phases = torch.arange(offsets.shape[0], device=offsets.device, dtype=torch.float64).square()
    # The tiny terms serve a layout of one point.
    axes = torch.arange(offsets.shape[1], device=offsets.device)
    first = _unit(phases.sin() @ offsets + 1e-100 * (axes == 0).double())
    if offsets.shape[1] == 1:
        return angles.cos().sign()[:, None] * first
    second = phases.cos() @ offsets + 1e-100 * (axes == 1).double()
    second = _unit(second - (second * first).sum() * first)
    return angles.cos()[:, None] * first + angles.sin()[:, None] * second


def spread_around(embedding: Tensor, is_stray: Tensor, a: float, b: float) -> Tensor:
    """The embedding with its strays on a sunflower's spiral, or in 1-D to either side by turns."""
    centre, start, gap = _surroundings(embedding, ~is_stray, a, b)
    numbers = torch.arange(int(is_stray.sum()), device=embedding.device, dtype=torch.float64)
    if len(centre) == 1:
        angles, distances = math.pi * numbers, start + gap * (numbers // 2)
    else:
        angles = math.pi * (3 - math.sqrt(5)) * numbers
        distances = (start.square() + 0.4 * gap.square() * numbers).sqrt()
    places = centre + distances[:, None] * _directions(embedding, ~is_stray, centre, angles)
    return embedding.index_put((is_stray,), places.float())


def _digests(rows: Tensor) -> Tensor:
    """`[n, 1]`: a number for each sparse row. Integers add up alike in any order."""
    entries = rows.detach().coalesce()
    owners, columns = entries.indices().unbind(0)
    mantissas = torch.frexp(entries.values().double().nan_to_num(0.0, 0.0, 0.0))[0]
    terms = (1 + columns % 1000003) * (1048576 * mantissas).long()
    return owners.new_zeros(rows.shape[0]).index_add(0, owners, terms)[:, None] % 1000000007


def scatter_around(
    rows: Tensor, embedding: Tensor, is_vertex: Tensor, a: float, b: float
) -> Tensor:
    """Positions for new strays. Each follows from its own values alone, and looks random."""
    centre, start, _ = _surroundings(embedding, is_vertex, a, b)
    if rows.is_sparse:
        rows = _digests(rows)
    columns = torch.arange(rows.shape[1], device=rows.device, dtype=torch.float64)
    # The mantissas tell rows apart at any scale.
    mantissas, exponents = frexp(rows.detach().double().nan_to_num(0.0, 0.0, 0.0))
    angles = ((1000 * mantissas + exponents).sin() * (1000 * (1 + columns).square().sin())).sum(1)
    distances = start * (1.5 + (math.e * angles).sin() / 2)
    return centre + distances[:, None] * _directions(embedding, is_vertex, centre, angles)


def has_no_neighbor(found: Neighbors, reach: float, metric: str) -> Tensor:
    """Under an angle, a zero row is at 1 from everything. A row with NaN is no stray."""
    is_stray = found.distances[:, 0] >= reach
    if metric in ("cosine", "correlation"):
        return is_stray | ((found.distances == 1) | (found.distances == math.inf)).all(1)
    return is_stray
