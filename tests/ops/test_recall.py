import math

import pytest
import torch

from torch_knn import Neighbors, recall


def row(distances, indices):
    return Neighbors(torch.tensor([distances], dtype=torch.float32), torch.tensor([indices]))


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (row([1, 2, 3, 3], [7, 5, 1, 2]), 1),
        (row([1, 2, 3, 3], [7, 5, 8, 9]), 1),
        (row([1, 3, 3, 3], [7, 1, 8, 9]), 0.75),
        (row([1, 1, 1, 4], [7, 7, 7, 9]), 0.25),
        (row([0.5, 0.6, 2.5, 9], [8, 9, 7, 1]), 0.5),
        (row([2, math.inf, math.inf, math.inf], [5, -1, -1, -1]), 0.25),
        (row([3, 3, 3, 3], [7, 5, 1, 2]), 1),
        (row([1, 2, 3, 3], [1, 2, 8, 9]), 0.5),
    ],
    ids=[
        "same",
        "other ties",
        "too many ties",
        "repeats",
        "rough distances",
        "padding",
        "rough ties",
        "ties for none",
    ],
)
def test_recall(found, expected):
    assert recall(found, row([1, 2, 3, 3], [7, 5, 1, 2])) == expected


def test_recall_counts_only_neighbours_that_exist():
    none, one = row([math.inf] * 2, [-1, -1]), row([1, math.inf], [3, -1])
    assert (recall(none, none), recall(one, one), recall(none, one)) == (1, 1, 0)
    with pytest.raises(ValueError, match="one shape"):
        recall(one, row([1], [3]))
