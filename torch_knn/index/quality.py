"""How good an approximate result is."""

import torch

from torch_knn.neighbors import Neighbors

# Distances that are relatively this close are ties: devices round them differently.
_TIE = 1e-6


def recall(found: Neighbors, exact: Neighbors) -> float:
    """The share of the exact neighbours that were found; 1 if there are none.

    A found row that is not among them counts too, if its distance in `found` ties with the last of
    theirs.
    """
    (distances, indices), (exact_distances, exact_indices) = found, exact
    shapes = [tuple(part.shape) for part in (distances, indices, exact_distances, exact_indices)]
    if len(set(shapes)) != 1 or not shapes[0]:
        raise ValueError(f"found and exact must all have one shape [..., k], got {shapes}")
    exact_distances, exact_indices = (part.detach().to(indices.device) for part in exact)
    exists = exact_indices >= 0
    if not exists.any():
        return 1.0

    wanted = exact_indices.long().sort().values
    indices, order = indices.long().sort()
    places = torch.searchsorted(wanted.contiguous(), indices.contiguous())
    is_wanted = wanted.gather(-1, places.clamp_max(wanted.shape[-1] - 1)) == indices
    is_new = indices > torch.nn.functional.pad(indices, (1, -1), value=-1)
    last = exact_distances.gather(-1, (exists.sum(-1, keepdim=True) - 1).clamp_min(0)).double()
    is_tie = torch.isclose(distances.detach().gather(-1, order).double(), last, _TIE, 0)
    # A tie can stand in only for an exact neighbour that ties as well.
    tied = exists & torch.isclose(exact_distances.double(), last, _TIE, 0)
    nearer = (is_new & is_wanted & ~is_tie).sum(-1)
    hits = nearer + (is_new & is_tie).sum(-1).minimum(tied.sum(-1))
    return (hits.minimum(exists.sum(-1)).sum().double() / exists.sum()).item()
