from contextlib import contextmanager

import pytest
import torch

from torch_knn import diagnostics
from torch_knn._library import BUILD

# The cards that a newer GPU can pose as.
POSES = {"T4": (7, 5), "A100": (8, 0), "RTX 4090": (8, 9)}
posed = None


def pose_as(card):
    global posed
    posed = card
    diagnostics.pose_as(card)


@contextmanager
def posing_as(card):
    """None keeps the present pose, as does a card that is newer."""
    before = posed
    pose_as(card if card and POSES[card] <= capability() else before)
    try:
        yield
    finally:
        pose_as(before)


def capability():
    own = torch.cuda.get_device_capability()
    return min(own, POSES[posed]) if posed else own


def on_cuda(*values):
    return pytest.param(*values, marks=pytest.mark.cuda)


def cuda_paths():
    paths = ["auto", "direct", "matrix", "stream", "spatial", "sweep"]
    paths += ["filter", "mma", "int8", "fused", "nearest", "skip"] * (capability() >= (8, 0))
    paths += ["pruned"] * ((9, 0) <= capability() < (12, 0))
    return paths + ["wgmma"] * (capability() == (9, 0) and "sm_90a" in BUILD.architectures)
