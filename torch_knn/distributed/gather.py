"""Each rank asks the owners for the distinct rows that it needs."""

import itertools

import torch
from torch import Tensor

from torch_knn import neighbors
from torch_knn.distributed._team import Group, Team


def gather_neighbors(
    values_shard: Tensor,
    indices: Tensor,
    process_group: Group = None,
    fill_value: bool | int | float = 0,
) -> Tensor:
    """Looks up the values of this rank's neighbours in the shards of all ranks.

    The result is that of :func:`torch_knn.gather_neighbors` on the concatenated shards. Each
    distinct row that a rank needs is sent to it once. All ranks must call it together.

    Args:
        values_shard: The values of this rank's corpus rows, `[m, c]` or `[m]`. All ranks must have
            the same width and dtype.
        indices: Global indices, `[..., n, k]`, which count through the shards in rank order.
        process_group: The ranks that share the values. By default it is the default group.
        fill_value: The value that padding (an index of -1) gets.

    Returns:
        The neighbours' values, `[..., n, k, c]`, or `[..., n, k]` for values `[m]`. They are
        differentiable in all shards.

    Raises:
        RuntimeError: On all ranks, if any rank has a bad argument.
    """
    team = Team("gather_neighbors", process_group, values_shard)
    with team.step() as report:
        team.check_rows("values_shard", values_shard, "[rows, columns] or [rows]", 1, 2)
        team.check_rows("indices", indices, "[..., n, k]")
        # Gathering nothing checks the dtypes, the devices and the fill value.
        neighbors.gather_neighbors(values_shard[:0], indices[..., :0], fill_value)
        report.common |= {
            "the shape of a row of values_shard": list(values_shard.shape[1:]),
            "the dtype of values_shard": str(values_shard.dtype),
            "the device type of values_shard": values_shard.device.type,
        }
        report.counts.append(len(values_shard))
    offsets = [0, *itertools.accumulate(team.counts(0))]

    with team.step() as report:
        faults = indices[(indices < -1) | (indices.long() >= offsets[-1])]
        if len(faults) > 0:
            raise ValueError(
                f"indices must be -1 (padding) or below {offsets[-1]}, got {int(faults[0])}"
            )
        wanted = indices[indices >= 0].long().unique()
        places = torch.searchsorted(wanted, indices.long().contiguous()).where(indices >= 0, -1)
        report.counts = torch.searchsorted(wanted, wanted.new_tensor(offsets)).diff().tolist()
        report.wants_gradient = values_shard.requires_grad
    from_others, by_others = report.counts, team.counts(team.rank)

    asked = team.exchange(wanted, from_others, by_others) - offsets[team.rank]
    rows = neighbors.gather_neighbors(values_shard, asked.unsqueeze(1)).squeeze(1)
    return neighbors.gather_neighbors(
        team.exchange(rows, by_others, from_others), places, fill_value
    )
