"""Drop-in replacements for the searches, the sampling and the Chamfer loss of pytorch3d.

They take batches of N point clouds as tensors `[N, P, D]`, padded to P points of D coordinates.
Results are differentiable to any order, and half-precision input gives float32 distances.

A point that holds NaN or infinity has no neighbours, and is not the neighbour of any point.
Distances that are missing for that reason are NaN.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_knn._tracing import register_result, scalar_as_tensor, sizes_may_vary, unless
from torch_knn.neighbors import gather_neighbors, knn, neighbor_distance
from torch_knn.points import farthest_points

__all__ = [
    "KNN",
    "ball_query",
    "chamfer_distance",
    "knn_gather",
    "knn_points",
    "sample_farthest_points",
]

Cloud = Any
"""A tensor, or pytorch3d's `Pointclouds`."""

Loss = Tensor | tuple[Tensor, Tensor]


class KNN(NamedTuple):
    """The result of :func:`knn_points` and :func:`ball_query`.

    Attributes:
        dists: The distances to the neighbours, `[N, P1, K]`, padded with 0. Euclidean distances are
            squared.
        idx: The indices of the neighbours in `p2`, `[N, P1, K]`. :func:`knn_points` pads them with
            0, and :func:`ball_query` with -1.
        knn: The coordinates of the neighbours, `[N, P1, K, D]`, or `None` if `return_nn` is false.
    """

    dists: Tensor
    idx: Tensor
    knn: Tensor | None


register_result(KNN, "compat.pytorch3d.KNN")


def _check_clouds(**clouds: Tensor) -> None:
    first, second = (list(cloud.shape) for cloud in clouds.values())
    if len(first) != 3 or len(second) != 3 or first[::2] != second[::2]:
        raise ValueError(
            f"{' and '.join(clouds)} must have shapes [N, P1, D] and [N, P2, D], "
            f"got {first} and {second}"
        )


def _checked_count(K: int) -> int:
    if K < 0:
        raise ValueError(f"K must be at least 0, got {K}")
    return K


def _mask_of(name: str, lengths: Tensor | None, cloud: Tensor) -> Tensor | None:
    if lengths is None:
        return None
    items, most = cloud.shape[:2]
    if not isinstance(lengths, Tensor) or lengths.shape != (items,):
        came = list(lengths.shape) if isinstance(lengths, Tensor) else type(lengths).__name__
        raise ValueError(f"{name} must be a tensor of shape [{items}], got {came}")
    is_bad = (lengths < 0) | (lengths > most)
    message = f"{name} must be within [0, the number of points], got another value at position "
    lengths = unless(lengths, is_bad, message)
    return torch.arange(most, device=cloud.device) < lengths.to(cloud.device).unsqueeze(1)


def _metric_of(norm: int) -> str:
    if norm not in (1, 2):
        raise ValueError(f"norm must be 1 or 2, got {norm!r}")
    return "manhattan" if norm == 1 else "sqeuclidean"


def _search(
    p1: Tensor, p2: Tensor, mask1: Tensor | None, mask2: Tensor | None, norm: int, k: int
) -> tuple[Tensor, Tensor]:
    """Distances padded with 0, and indices with -1."""
    distances, indices = knn(p1, p2, k, _metric_of(norm), query_mask=mask1, corpus_mask=mask2)
    # Non-finite points have no neighbours, and as padding would drop out of a loss unnoticed.
    if mask1 is None and mask2 is None and not sizes_may_vary() and k <= p2.size(1):
        return distances.where(indices >= 0, math.nan), indices
    counts = p2.size(1) if mask2 is None else mask2.sum(1).view(-1, 1, 1)
    is_due = torch.arange(k, device=p1.device) < counts
    if mask1 is not None:
        is_due = is_due & mask1.unsqueeze(2)
    return distances.where(indices >= 0, 0).masked_fill(is_due & (indices < 0), math.nan), indices


def knn_points(
    p1: Tensor,
    p2: Tensor,
    lengths1: Tensor | None = None,
    lengths2: Tensor | None = None,
    norm: int = 2,
    K: int = 1,
    version: int = -1,
    return_nn: bool = False,
    return_sorted: bool = True,
) -> KNN:
    """Finds the K nearest points of `p2` for each point of `p1`.

    Args:
        p1: The clouds of queries, `[N, P1, D]`.
        p2: The clouds to search, `[N, P2, D]`.
        lengths1: The number of real points in each cloud of `p1`, `[N]`. By default it is P1.
        lengths2: The number of real points in each cloud of `p2`, `[N]`. By default it is P2.
        norm: 2 for squared Euclidean distances, or 1 for Manhattan distances.
        K: The number of neighbours for each point.
        version: Has no effect.
        return_nn: If true, the result also holds the coordinates of the neighbours.
        return_sorted: Has no effect, since the neighbours always come nearest first.

    Returns:
        A :class:`KNN` tuple of `dists`, `idx` and `knn`. Distances and indices are 0 for queries
        past `lengths1`, and in columns past `lengths2`.
    """
    _check_clouds(p1=p1, p2=p2)
    masks = _mask_of("lengths1", lengths1, p1), _mask_of("lengths2", lengths2, p2)
    distances, indices = _search(p1, p2, *masks, norm, _checked_count(K))
    indices = indices.clamp_min(0)
    return KNN(distances, indices, knn_gather(p2, indices, lengths2) if return_nn else None)


def knn_gather(x: Tensor, idx: Tensor, lengths: Tensor | None = None) -> Tensor:
    """Looks up the features of the neighbours that :func:`knn_points` found.

    Args:
        x: The features of the searched points, `[N, M, U]`.
        idx: The indices of the neighbours, `[N, L, K]`.
        lengths: The number of real points in each cloud of `x`, `[N]`. By default it is M.

    Returns:
        The neighbours' features, `[N, L, K, U]`. If a cloud has fewer than K points, the remaining
        neighbours get zeros.
    """
    if x.dim() != 3 or idx.dim() != 3 or x.size(0) != idx.size(0):
        raise ValueError(
            "x and idx must have shapes [N, M, U] and [N, L, K], "
            f"got {list(x.shape)} and {list(idx.shape)}"
        )
    mask = _mask_of("lengths", lengths, x)
    counts = x.size(1) if mask is None else mask.sum(1).view(-1, 1, 1)
    return gather_neighbors(x, idx.where(torch.arange(idx.size(2), device=idx.device) < counts, -1))


def ball_query(
    p1: Tensor,
    p2: Tensor,
    lengths1: Tensor | None = None,
    lengths2: Tensor | None = None,
    K: int = 500,
    radius: float = 0.2,
    return_nn: bool = True,
    skip_points_outside_cube: bool = False,
) -> KNN:
    """Finds up to K points of `p2` that are closer than `radius` to each point of `p1`.

    The points that it finds are those with the lowest indices, which need not be the nearest.

    Args:
        p1: The clouds of queries, `[N, P1, D]`.
        p2: The clouds to search, `[N, P2, D]`.
        lengths1: The number of real points in each cloud of `p1`, `[N]`. By default it is P1.
        lengths2: The number of real points in each cloud of `p2`, `[N]`. By default it is P2.
        K: The greatest number of neighbours for each point.
        radius: The Euclidean radius. A point at exactly this distance is left out.
        return_nn: If true, the result also holds the coordinates of the neighbours.
        skip_points_outside_cube: Has no effect.

    Returns:
        A :class:`KNN` tuple of squared distances, indices and coordinates, in the order of the
        indices. The indices are padded with -1, and the other two with 0.
    """
    _check_clouds(p1=p1, p2=p2)
    if not radius >= 0:
        raise ValueError(f"radius must be at least 0, got {radius}")
    masks = _mask_of("lengths1", lengths1, p1), _mask_of("lengths2", lengths2, p2)
    dtype = torch.float64 if torch.float64 in (p1.dtype, p2.dtype) else torch.float32
    rows = p1.detach().to(dtype), p2.detach().to(dtype)
    # In float32, as the original squares it.
    bound = scalar_as_tensor(radius).float().square().double()
    indices = torch.ops.torch_knn._first_within(*rows, 0.0, _checked_count(K), *masks, bound)
    distances = neighbor_distance(p1, p2, indices, "sqeuclidean")
    has_failed = distances.isnan() if masks[0] is None else distances.isnan() & masks[0][..., None]
    distances = distances.where((indices >= 0) | has_failed, 0)
    return KNN(distances, indices, gather_neighbors(p2, indices) if return_nn else None)


def sample_farthest_points(
    points: Tensor,
    lengths: Tensor | None = None,
    K: int | list[int] | Tensor = 50,
    random_start_point: bool = False,
) -> tuple[Tensor, Tensor]:
    """Samples K points of each cloud, each the farthest from the samples before it.

    Args:
        points: The clouds, `[N, P, D]`.
        lengths: The number of real points in each cloud, `[N]`. By default it is P.
        K: The number of samples, or a list or tensor `[N]` with a number for each cloud.
        random_start_point: If true, each cloud starts at a random point, and otherwise at its first
            point.

    Returns:
        A pair of the sampled points, `[N, K, D]`, and their indices, `[N, K]`, for the largest K. A
        cloud with fewer samples has its points padded with 0 and its indices with -1.
    """
    if points.dim() != 3:
        raise ValueError(f"points must have shape [N, P, D], got {list(points.shape)}")
    mask = _mask_of("lengths", lengths, points)
    sample = functools.partial(farthest_points, points, mask=mask, random_start=random_start_point)
    if isinstance(K, list | Tensor):
        counts = torch.as_tensor(K, device=points.device)
        if counts.shape != (points.size(0),):
            raise ValueError(f"K must have one entry for each of {len(points)} clouds, got {K}")
        counts = unless(counts, counts < 0, "K must be at least 0, got less at position ")
        most: Any = torch.cat([counts, counts.new_zeros(1)]).max().item()
        is_due = torch.arange(most, device=points.device) < counts.unsqueeze(1)
        indices = sample(most).where(is_due, -1)
    else:
        indices = sample(_checked_count(K))
    return gather_neighbors(points, indices.unsqueeze(1)).squeeze(1), indices


class _Side(NamedTuple):
    points: Tensor
    mask: Tensor | None
    normals: Tensor | None


def _side_of(name: str, cloud: Cloud, lengths: Tensor | None, normals: Tensor | None) -> _Side:
    if hasattr(cloud, "points_padded"):
        lengths, normals = cloud.num_points_per_cloud(), cloud.normals_padded()
        cloud = cloud.points_padded()
    if not isinstance(cloud, Tensor) or cloud.dim() != 3:
        came = list(cloud.shape) if isinstance(cloud, Tensor) else type(cloud).__name__
        raise ValueError(f"{name} must be Pointclouds or a tensor of shape [N, P, D], got {came}")
    if normals is not None and (normals.dim() != 3 or normals.shape[:2] != cloud.shape[:2]):
        raise ValueError(
            f"{name}_normals must have a row for each point of {name} {list(cloud.shape)}, "
            f"got {list(normals.shape)}"
        )
    return _Side(cloud, _mask_of(f"{name}_lengths", lengths, cloud), normals)


def _is_plain(side: _Side) -> bool:
    """Whether it has points, and nothing else. A compiled graph would guard on the size."""
    is_bare = side.mask is None and side.normals is None
    return is_bare and not torch.compiler.is_compiling() and side.points.numel() > 0


def _point_losses(source: _Side, target: _Side, norm: int, abs_cosine: bool) -> list[Tensor]:
    """`[N, P]` of distances and, where both sides have normals, of their misalignments."""
    distances, indices = _search(source.points, target.points, source.mask, target.mask, norm, 1)
    if source.normals is None or target.normals is None:
        return [distances.squeeze(2)]
    takes_part = torch.ones_like(indices, dtype=torch.bool)
    if source.mask is not None:
        takes_part = source.mask.unsqueeze(2)
    nearest = gather_neighbors(target.normals, indices).squeeze(2)
    cosines = torch.cosine_similarity(source.normals.where(takes_part, 0), nearest, 2, eps=1e-6)
    errors = 1 - (cosines.abs() if abs_cosine else cosines)
    return [distances.squeeze(2), errors.where(takes_part.squeeze(2), 0)]


def _reduce_points(losses: Tensor, mask: Tensor | None, reduction: str) -> Tensor:
    if reduction == "max" and losses.size(1) > 0:
        return losses.max(1).values
    if reduction != "mean":
        return losses.sum(1)
    counts = max(losses.size(1), 1) if mask is None else mask.sum(1).clamp_min(1)
    return losses.sum(1) / counts


def _reduce_items(losses: Tensor, weights: Tensor | None, reduction: str | None) -> Tensor:
    if reduction is None:
        return losses
    if reduction == "sum":
        return losses.sum()
    if weights is None:
        return losses.sum() / max(losses.size(0), 1)
    return losses.sum() / weights.sum().where(weights.any(), 1)


def _check_reductions(batch: str | None, point: str | None, has_normals: bool) -> None:
    if batch not in ("mean", "sum", None):
        raise ValueError(f"batch_reduction must be 'mean', 'sum' or None, got {batch!r}")
    if point not in ("mean", "sum", "max", None):
        raise ValueError(f"point_reduction must be 'mean', 'sum', 'max' or None, got {point!r}")
    if point is None and batch is not None:
        raise ValueError(f"batch_reduction must be None when point_reduction is, got {batch!r}")
    if point == "max" and has_normals:
        raise ValueError("x_normals and y_normals must be None with point_reduction='max'")


def _checked_weights(weights: Tensor, items: int) -> Tensor:
    if weights.shape != (items,):
        raise ValueError(f"weights must have shape [{items}], got {list(weights.shape)}")
    message = "weights must be at least 0, got another value at position "
    # The check has no derivative, so the weights take on its zeros.
    return weights + unless(torch.zeros_like(weights), ~(weights >= 0), message)


def chamfer_distance(
    x: Cloud,
    y: Cloud,
    x_lengths: Tensor | None = None,
    y_lengths: Tensor | None = None,
    x_normals: Tensor | None = None,
    y_normals: Tensor | None = None,
    weights: Tensor | None = None,
    batch_reduction: str | None = "mean",
    point_reduction: str | None = "mean",
    norm: int = 2,
    single_directional: bool = False,
    abs_cosine: bool = True,
) -> tuple[Loss, Loss | None]:
    """Computes the Chamfer loss between two batches of point clouds.

    Each point costs its distance to the nearest point of the other cloud. The costs are reduced
    over the points of each cloud, added over the two directions, and then reduced over the batch.

    Args:
        x: The first clouds, as a tensor `[N, P1, D]` or as pytorch3d's `Pointclouds`, which
            supplies its own lengths and normals.
        y: The second clouds, as a tensor `[N, P2, D]` or as `Pointclouds`.
        x_lengths: The number of real points in each cloud of `x`, `[N]`. By default it is P1.
        y_lengths: The number of real points in each cloud of `y`, `[N]`. By default it is P2.
        x_normals: The normals of the points of `x`, `[N, P1, D]`.
        y_normals: The normals of the points of `y`, `[N, P2, D]`.
        weights: A factor for each pair of clouds, `[N]`, which must not be negative. A mean over
            the batch then divides by the sum of the weights.
        batch_reduction: `"mean"`, `"sum"`, or `None` for a loss `[N]` for each pair of clouds.
        point_reduction: `"mean"`, `"sum"`, `"max"` or `None`. `"max"` takes the largest cost in
            either direction, and allows no normals. `None` keeps each point's cost, and needs
            `batch_reduction=None`.
        norm: 2 for squared Euclidean distances, or 1 for Manhattan distances.
        single_directional: If true, only the points of `x` have a cost.
        abs_cosine: If true, a normal costs 1 minus the absolute cosine with its nearest point's
            normal, so that opposite normals count as equal. If false, the cosine keeps its sign.

    Returns:
        A pair of the loss of the points and the loss of the normals. The second is `None` unless
        both clouds have normals. With `point_reduction=None`, each loss is itself a pair of tensors
        `[N, P1]` and `[N, P2]`, or only the first of them with `single_directional`.
    """
    has_normals = x_normals is not None or y_normals is not None
    _check_reductions(batch_reduction, point_reduction, has_normals)
    sides = _side_of("x", x, x_lengths, x_normals), _side_of("y", y, y_lengths, y_normals)
    _check_clouds(x=sides[0].points, y=sides[1].points)
    if weights is not None:
        weights = _checked_weights(weights, sides[0].points.size(0))
    is_default = batch_reduction == point_reduction == "mean" and not single_directional
    if is_default and weights is None and _is_plain(sides[0]) and _is_plain(sides[1]):
        # Launches take most of a call's time. Nothing is padded here, and a cloud without finite
        # points gives NaN in its own direction.
        x, y, metric = sides[0].points, sides[1].points, _metric_of(norm)
        return knn(x, y, 1, metric).distances.mean() + knn(y, x, 1, metric).distances.mean(), None

    def reduce(*directions: Tensor) -> Loss:
        parts = [part if weights is None else part * weights.unsqueeze(1) for part in directions]
        if point_reduction is None:
            return parts[0] if single_directional else (parts[0], parts[1])
        masks = (side.mask for side in sides)
        items = [_reduce_points(*pair, point_reduction) for pair in zip(parts, masks, strict=False)]
        joined = functools.reduce(torch.maximum if point_reduction == "max" else torch.add, items)
        return _reduce_items(joined, weights, batch_reduction)

    directions = [sides] if single_directional else [sides, sides[::-1]]
    losses = [_point_losses(source, target, norm, abs_cosine) for source, target in directions]
    of_points, *of_normals = (reduce(*kind) for kind in zip(*losses, strict=True))
    return of_points, of_normals[0] if of_normals and point_reduction != "max" else None
