"""Files of plain values and arrays: versioned, checked, written atomically, and free of code.

A file is safetensors. Its metadata has the `kind`, the `format` version, a `checksum` and the
`content`: JSON in which a one-key object tags whatever JSON lacks, and names an array's tensor.
"""

import json
import os
import struct
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors
import torch
from torch import Tensor

from torch_knn._replacing import replacing

FilePath = str | os.PathLike[str]

# The allocator may keep several freed pieces.
_PIECE_BYTES = 4 << 20
_DTYPE_NAMES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}


@dataclass(frozen=True)
class ChosenRows:
    """Is stored as the tensor `table[rows]`, which is never made whole."""

    table: Tensor
    rows: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.rows.shape + self.table.shape[1:]

    @property
    def dtype(self) -> torch.dtype:
        return self.table.dtype


Stored = Tensor | ChosenRows


def _pack(value: object, name: str, tensors: dict[str, Stored]) -> object:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Stored) and value.dtype in _DTYPE_NAMES:
        tensors[name] = value.detach().to_dense() if isinstance(value, Tensor) else value
        return {"tensor": name}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        tensors[name] = torch.from_numpy(
            np.require(value, value.dtype.newbyteorder("="), ["C", "A", "W"])
        )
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


def _pieces(tensor: Stored) -> Iterator[memoryview]:
    """The tensor's bytes in order, wherever it lies, with no more than a piece copied at a time."""
    if isinstance(tensor, ChosenRows):
        for part in tensor.rows.split(_PIECE_BYTES // max(1, tensor.table[:1].nbytes) + 1):
            yield from _pieces(tensor.table.index_select(0, part))
    elif tensor.nbytes > _PIECE_BYTES:
        rows = _PIECE_BYTES * len(tensor) // tensor.nbytes
        for part in tensor.split(rows) if rows > 0 else tensor.unbind():
            yield from _pieces(part)
    elif tensor.nbytes > 0:
        piece = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
        yield piece.view(-1).view(torch.uint8).numpy().data


def _checksum(content: str, tensors: Mapping[str, Stored]) -> str:
    total = zlib.crc32(content.encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), total)
        for piece in _pieces(tensor):
            total = zlib.crc32(piece, total)
    return f"{total:08x}"


def _stream(file: BinaryIO, tensors: dict[str, Stored], metadata: dict[str, str]) -> None:
    """safetensors' own writer needs every tensor whole and contiguous in host memory."""
    header: dict[str, object] = {"__metadata__": metadata}
    # Widest first, so that every tensor is aligned.
    names, end = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize), 0
    for name in names:
        tensor = tensors[name]
        begin, end = end, end + tensor.shape.numel() * tensor.dtype.itemsize
        dtype = _DTYPE_NAMES[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": (begin, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(struct.pack("<Q", len(text)) + text)
    for name in names:
        file.writelines(_pieces(tensors[name]))


def check_format(found: object, newest: int, source: str) -> None:
    if found not in range(1, newest + 1):
        raise ValueError(
            f"{source} has format {found}, and this torch_knn reads formats up to {newest}. "
            "It needs a newer torch_knn."
        )


def write(path: FilePath, kind: str, version: int, values: dict[str, Any]) -> None:
    """If this fails, what was at `path` stays."""
    tensors: dict[str, Stored] = {}
    content = json.dumps(_pack(values, "", tensors))
    checksum = _checksum(content, tensors)
    metadata = {"kind": kind, "format": str(version), "checksum": checksum, "content": content}
    with replacing(Path(path)) as file:
        _stream(file, tensors, metadata)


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
