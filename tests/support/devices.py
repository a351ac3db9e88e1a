import pytest
import torch

from torch_knn._library import BUILD


def on_cuda(*values):
    return pytest.param(*values, marks=pytest.mark.cuda)


def cuda_paths():
    capability = torch.cuda.get_device_capability()
    paths = ["auto", "direct", "matrix", "stream", "spatial", "sweep"]
    paths += ["filter", "mma", "skip"] * (capability >= (8, 0))
    return paths + ["wgmma"] * (capability == (9, 0) and "sm_90a" in BUILD.architectures)
