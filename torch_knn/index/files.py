"""Indexes in files."""

import torch

from torch_knn import _storage
from torch_knn.index._base import Index
from torch_knn.index.graph import GraphIndex
from torch_knn.index.ivf import IVFIndex

_KIND = "torch_knn index"
_CLASSES: dict[str, type[IVFIndex | GraphIndex]] = {"IVFIndex": IVFIndex, "GraphIndex": GraphIndex}


def save_index(index: IVFIndex | GraphIndex, path: _storage.FilePath) -> None:
    """Writes an index to a safetensors file, which loads on any device and in C++.

    The file has a format version and a checksum, and holds no removed rows or spare slots. It is
    written piece by piece, so saving needs little memory.

    Args:
        index: The :class:`~torch_knn.IVFIndex` or :class:`~torch_knn.GraphIndex` to save.
        path: Where to write the file. An existing file is replaced only once the new one is
            complete, and the new one keeps its permissions.
    """
    name = next((name for name, known in _CLASSES.items() if isinstance(index, known)), None)
    if name is None:
        raise TypeError(f"index must be an {' or a '.join(_CLASSES)}, got {type(index).__name__}")
    content = {"class": name, "settings": index._settings(), "tensors": index._compacted()}
    _storage.write(path, _KIND, Index.FORMAT, content)


def load_index(
    path: _storage.FilePath, device: torch.device | str | None = None
) -> IVFIndex | GraphIndex:
    """Reads an index that :func:`~torch_knn.save_index` wrote.

    The file is checked, and no code from it is run.

    Args:
        path: The file to read.
        device: The device to put the index on. By default it is the CPU.

    Returns:
        An :class:`~torch_knn.IVFIndex` or a :class:`~torch_knn.GraphIndex`, whichever was saved.

    Raises:
        ValueError: If the file is cut short, altered, inconsistent or of a newer format.
    """
    content = _storage.read(path, _KIND, Index.FORMAT)
    try:
        index = _CLASSES[content["class"]](**content["settings"])
        index.load_state_dict(content["tensors"], assign=True)
    except (KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged, or needs a newer torch_knn: {error}") from None
    return index if device is None else index.to(device)
