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
    """`gather_neighbors` of this rank's `indices` from everyone's shards `[m, c]` or `[m]`."""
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
