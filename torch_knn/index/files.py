"""Indexes in files."""

import torch

from torch_knn import _storage
from torch_knn.index._base import Index
from torch_knn.index.graph import GraphIndex
from torch_knn.index.ivf import IVFIndex

_KIND = "torch_knn index"
_CLASSES: dict[str, type[IVFIndex | GraphIndex]] = {"IVFIndex": IVFIndex, "GraphIndex": GraphIndex}


def save_index(index: IVFIndex | GraphIndex, path: _storage.FilePath) -> None:
    """Writes a file that loads on any device. If this fails, what was at `path` stays."""
    name = next((name for name, known in _CLASSES.items() if isinstance(index, known)), None)
    if name is None:
        raise TypeError(f"index must be an {' or a '.join(_CLASSES)}, got {type(index).__name__}")
    content = {"class": name, "settings": index._settings(), "tensors": index._compacted()}
    _storage.write(path, _KIND, Index.FORMAT, content)


def load_index(
    path: _storage.FilePath, device: torch.device | str | None = None
) -> IVFIndex | GraphIndex:
    """Reads and checks a file from `save_index`, and runs no code from it.

    The index is on the CPU, unless `device` is given.
    """
    content = _storage.read(path, _KIND, Index.FORMAT)
    try:
        index = _CLASSES[content["class"]](**content["settings"])
        index.load_state_dict(content["tensors"], assign=True)
    except (KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged, or needs a newer torch_knn: {error}") from None
    return index if device is None else index.to(device)
