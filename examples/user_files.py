"""Rows and labels from a user's own .npy, .npz, .pt or CSV file.

What cannot be read beyond doubt raises a ValueError that says why.
"""

import csv
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from textwrap import shorten
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]

# What pandas and R call the column in which they number the rows.
_ROW_NUMBERS = ("", "Unnamed: 0", "index", "...1")
_MISSING = ("", "NA", "#N/A")


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def _read_lines(path: Path) -> list[tuple[int, list[str]]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file, skipinitialspace=True)
        try:
            return [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except UnicodeDecodeError:
            raise ValueError("it is not UTF-8 text. Save it as CSV UTF-8") from None


def _as_cells(rows: list[list[str]]) -> Array:
    """A matrix of text, without empty columns."""
    width = max(map(len, rows), default=0)
    cells = np.array([row + [""] * (width - len(row)) for row in rows], dtype=object, ndmin=2)
    return cells[:, (cells != "").any(0)]


def _has_header(cells: Array, label_column: str | None) -> bool:
    first, second = cells[0], cells[min(1, len(cells) - 1)]
    over_numbers = [name for name, cell in zip(first, second, strict=True) if _is_number(cell)]
    if not over_numbers or not all(map(_is_number, over_numbers)):
        return True
    if label_column and label_column in first and not _is_number(label_column):
        return True
    # Years and wavelengths are names too, as are pandas' 0, 1, 2.
    counts = [int(name) for name in over_numbers if name.isdecimal()]
    if len(counts) == len(over_numbers) > 1 and counts == sorted(set(counts)):
        raise ValueError("its first line may be names or numbers. Say which: --header, --no-header")
    return False


def _number_in(cell: str, line: int, column: str) -> float:
    if _is_number(cell):
        return float(cell)
    if cell in _MISSING:
        raise ValueError(f"line {line} has a missing value in column {column!r}")
    raise ValueError(
        f"line {line} has {cell!r} in column {column!r}, where a plain number such as 1234.5 must "
        "be. Name a column of labels with --labels"
    )


def _read_table(
    path: Path, label_column: str | None, header: bool | None
) -> tuple[Array, Array | None]:
    filled = [(line, row) for line, row in _read_lines(path) if any(row)]
    if not filled:
        raise ValueError("it is empty")
    lines, cells = [line for line, _ in filled], _as_cells([row for _, row in filled])
    if (
        any(re.search(r"\d[;\t]|[;\t]-?\d", cell) for cell in cells[-1])
        and label_column not in cells[0]
    ):
        raise ValueError(
            f"line {lines[-1]} has semicolons or tabs between its cells. Save it with commas "
            "between cells and a point before decimals"
        )
    names = [str(i + 1) for i in range(cells.shape[1])]
    if _has_header(cells, label_column) if header is None else header:
        names, cells, lines = list(cells[0]), cells[1:], lines[1:]
    if "" in names[1:]:
        raise ValueError("its first line must name every column. Remove any title above the names")
    if label_column is not None and label_column not in names:
        raise ValueError(
            f"--labels must be a file or one of the columns {names}, got {label_column!r}"
        )
    used = [i for i, name in enumerate(names) if name not in (*_ROW_NUMBERS, label_column)]
    print(
        f"reading {len(lines)} rows of the columns", shorten(", ".join(names[i] for i in used), 200)
    )
    rows = [
        [_number_in(row[i], line, names[i]) for i in used]
        for line, row in zip(lines, cells, strict=True)
    ]
    labels = None if label_column is None else cells[:, names.index(label_column)]
    return np.array(rows, ndmin=2), labels


def _chosen(content: object, name: str, path: Path) -> object:
    if not isinstance(content, Mapping):
        return content
    if name in content:
        return content[name]
    if len(content) == 1 and not name:
        return next(iter(content.values()))
    raise ValueError(f"it holds {list(content)}. Choose one, as in {path}:NAME")


def _read_array(source: str) -> Array:
    """`source` is a path, or `path:name` for one of several arrays."""
    file, _, name = (source, "", "") if Path(source).exists() else source.rpartition(":")
    path = Path(file or source)
    try:
        if path.suffix.lower() in (".npy", ".npz"):
            content = np.load(path)
        elif path.suffix.lower() in (".pt", ".pth"):
            content = torch.load(path, map_location="cpu", weights_only=True)
        else:
            raise ValueError("it must be a .npy, .npz, .pt or .csv file")
        content = _chosen(content, name, path)
    except (EOFError, RuntimeError, pickle.UnpicklingError, zipfile.BadZipFile) as error:
        raise ValueError(f"it is damaged, or holds more than arrays: {error}") from None
    if isinstance(content, torch.Tensor):
        dense = content.detach().to_dense()
        return (dense.float() if dense.dtype == torch.bfloat16 else dense).numpy()
    if not isinstance(content, np.ndarray):
        raise ValueError(f"it must hold an array or a tensor, got {type(content).__name__}")
    return content


def is_table(source: str) -> bool:
    return source.lower().endswith(".csv")


def read_rows(
    source: str, label_column: str | None = None, header: bool | None = None
) -> tuple[Array, Array | None]:
    if is_table(source):
        return _read_table(Path(source), label_column, header)
    rows = _read_array(source)
    return rows.reshape(len(rows), -1) if rows.ndim > 2 and rows.size else rows, None


def read_labels(source: str, count: int) -> Array:
    """Those in a CSV file stay text, and may stand under a header. An empty line has no label."""
    if is_table(source):
        rows = [row for _, row in _read_lines(Path(source))]
        while rows and not rows[-1]:
            rows.pop()
        labels = _as_cells(rows)
        if len(labels) == count + 1:
            labels = labels[1:, 1:] if labels[0, 0] == "" else labels[1:]
    else:
        labels = _read_array(source)
    if labels.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"it must hold one label for each of {count} rows, got shape {labels.shape}"
        )
    return labels.reshape(count)


def as_measurements(labels: Array) -> Array:
    """Text that is mostly distinct numbers, such as prices, is for a colour bar."""
    known = {str(label) for label in labels} - set(_MISSING)
    if (
        labels.dtype != object
        or len(known) <= max(20, len(labels) / 4)
        or not all(map(_is_number, known))
    ):
        return labels
    return np.array([float(label) if label in known else np.nan for label in labels])
