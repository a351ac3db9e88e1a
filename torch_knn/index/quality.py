"""How good an approximate result is."""

import torch
from torch import Tensor

from torch_knn.neighbors import Neighbors

# Distances that are relatively this close are ties: devices round them differently.
_TIE = 1e-6


def _is_among(values: Tensor, rows: Tensor) -> Tensor:
    rows = rows.long().sort().values.contiguous()
    places = torch.searchsorted(rows, values.long().contiguous())
    return rows.gather(-1, places.clamp_max(rows.shape[-1] - 1)) == values


def recall(found: Neighbors, exact: Neighbors) -> float:
    """Measures the share of the true neighbours that an approximate search found.

    Ties do not count against the search. If a missed neighbour ties with the last of the true ones,
    another found row at that distance counts in its place.

    Args:
        found: The result of the approximate search, as distances and indices `[..., k]`.
        exact: The result of an exact search for the same queries, in the same shape.

    Returns:
        The recall over all queries, from 0 to 1. It is 1 if `exact` holds only padding.

    Raises:
        ValueError: If the shapes differ.
    """
    (distances, indices), (exact_distances, exact_indices) = found, exact
    shapes = [tuple(part.shape) for part in (distances, indices, exact_distances, exact_indices)]
    if len(set(shapes)) != 1 or not shapes[0]:
        raise ValueError(f"found and exact must all have one shape [..., k], got {shapes}")
    exact_distances, exact_indices = (part.detach().to(indices.device) for part in exact)
    exists = exact_indices >= 0
    if not exists.any():
        return 1.0

    order = indices.argsort(stable=True)
    indices, distances = indices.gather(-1, order), distances.detach().gather(-1, order)
    is_first = indices > torch.nn.functional.pad(indices, (1, -1), value=-1)
    is_found = exists & _is_among(exact_indices, indices)
    last = exact_distances.gather(-1, (exists.sum(-1, keepdim=True) - 1).clamp_min(0)).double()
    spare = (
        is_first & ~_is_among(indices, exact_indices) & distances.double().isclose(last, _TIE, 0)
    )
    # A tie can stand in only for a missed neighbour that ties as well.
    missed = exists & ~is_found & exact_distances.double().isclose(last, _TIE, 0)
    hits = is_found.sum(-1) + spare.sum(-1).minimum(missed.sum(-1))
    return (hits.sum().double() / exists.sum()).item()
