"""Files of plain values and arrays: versioned, checked, written atomically, and free of code.

A file is safetensors. Its metadata has the `kind`, the `format` version, a `checksum` and the
`content`: JSON in which a one-key object tags whatever JSON lacks, and names an array's tensor.
"""

import json
import os
import secrets
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

FilePath = str | os.PathLike[str]


def _pack(value: object, name: str, tensors: dict[str, Tensor]) -> object:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        tensors[name] = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        return {"tensor": name}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        tensors[name] = torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
        return {"array": name}
    if isinstance(value, list | tuple):
        items = [_pack(item, f"{name}/{i}", tensors) for i, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"dict": {key: _pack(item, f"{name}/{key}", tensors) for key, item in value.items()}}
    raise TypeError(
        f"cannot save {name.lstrip('/')}: a file holds plain values and arrays, got "
        f"{type(value).__name__}"
    )


def _unpack(packed: object, tensors: dict[str, Tensor]) -> object:
    match packed:
        case {"tensor": str(name)}:
            return tensors[name]
        case {"array": str(name)}:
            return tensors[name].numpy()
        case {"tuple": list(items)}:
            return tuple(_unpack(item, tensors) for item in items)
        case {"dict": dict(items)}:
            return {key: _unpack(item, tensors) for key, item in items.items()}
        case list(items):
            return [_unpack(item, tensors) for item in items]
    return packed


def _checksum(content: str, tensors: dict[str, Tensor]) -> str:
    total = zlib.crc32(content.encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), total)
        if tensor.numel():
            total = zlib.crc32(tensor.view(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


def check_format(found: object, newest: int, source: str) -> None:
    if found not in range(1, newest + 1):
        raise ValueError(
            f"{source} has format {found}, and this torch_knn reads formats up to {newest}. "
            "It needs a newer torch_knn."
        )


def write(path: FilePath, kind: str, version: int, values: dict[str, Any]) -> None:
    """If this fails, what was at `path` stays."""
    tensors: dict[str, Tensor] = {}
    content = json.dumps(_pack(values, "", tensors))
    checksum = _checksum(content, tensors)
    metadata = {"kind": kind, "format": str(version), "checksum": checksum, "content": content}
    # Through a link, the file that it points to is replaced.
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: there is no folder {target.parent}")
    draft = target.with_name(f".torch_knn-{secrets.token_hex(8)}")
    try:
        with draft.open("xb") as file:
            file.write(safetensors.torch.save(tensors, metadata))
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def read(path: FilePath, kind: str, newest: int) -> dict[str, Any]:
    """The values that `write` stored, with tensors on the CPU."""
    # Opening it first gives the usual errors for a folder, or a file that is missing.
    Path(path).open("rb").close()
    try:
        with safetensors.safe_open(os.fspath(path), "pt") as file:
            metadata = file.metadata() or {}
            # Copies, so that nothing depends on the file from here on.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut short, damaged or no torch_knn file: {error}") from None
    if metadata.get("kind") != kind:
        raise ValueError(f"{path} must hold a {kind}, got {metadata.get('kind', 'other data')}")
    version, content = metadata.get("format", ""), metadata.get("content", "")
    if not version.isdecimal():
        raise ValueError(f"{path} is damaged: it has no format version")
    check_format(int(version), newest, str(path))
    if metadata.get("checksum") != _checksum(content, tensors):
        raise ValueError(f"{path} is damaged: its checksum does not match")
    values = _unpack(json.loads(content), tensors)
    if not isinstance(values, dict):
        raise ValueError(f"{path} is damaged: it holds no named values")
    return values
