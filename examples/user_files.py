"""Rows and labels from a user's own .npy, .npz, .pt or CSV file.

What cannot be read beyond doubt raises a ValueError that says why.
"""

import csv
import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


@dataclass
class Table:
    """The cells of a CSV file as text, without its empty lines and columns."""

    cells: Array
    lines: list[int]

    @classmethod
    def read(cls, path: Path) -> "Table":
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file, skipinitialspace=True)
            try:
                read = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
            except UnicodeDecodeError:
                raise ValueError("it is not UTF-8 text. Save it as CSV UTF-8") from None
        rows = {line: row for line, row in read if any(row)}
        if not rows:
            raise ValueError("it is empty")
        width = max(map(len, rows.values()))
        cells = np.array([row + [""] * (width - len(row)) for row in rows.values()], dtype=object)
        return cls(cells[:, (cells != "").any(0)], list(rows))

    def has_header(self) -> bool:
        """It names the columns in words, or counts them from 0 as pandas does."""
        names = [name for name in self.cells[0] if name]
        is_counting = len(names) > 2 and names == [str(i) for i in range(len(names))]
        below = self.cells[min(1, len(self.cells) - 1)]
        over_numbers = [a for a, b in zip(self.cells[0], below, strict=True) if a and _is_number(b)]
        return is_counting or not any(map(_is_number, over_numbers))

    def rows_and_labels(self, label_column: str | None) -> tuple[Array, Array | None]:
        first = int(self.has_header())
        cells, lines = self.cells[first:], self.lines[first:]
        if not lines:
            raise ValueError("it has no rows of numbers")
        if any(mark in cell for cell in cells[-1, :2] for mark in ";\t"):
            raise ValueError(
                f"line {lines[-1]} has semicolons or tabs between its cells. Save it with commas "
                "between cells and a point before decimals"
            )
        names = list(self.cells[0]) if first else [str(i + 1) for i in range(cells.shape[1])]
        if "" in names[1:]:
            raise ValueError(
                f"line {self.lines[0]} must name every column. Remove any title or note above the "
                "column names"
            )
        if label_column is not None and label_column not in names:
            raise ValueError(
                f"--labels must be a file or one of the columns {names}, got {label_column!r}"
            )
        # pandas and R write their row numbers in a first column without a name.
        columns = [i for i, name in enumerate(names) if name not in ("", label_column)]
        for (row, place), cell in np.ndenumerate(cells[:, columns]):
            if not _is_number(cell):
                raise ValueError(
                    f"line {lines[row]} has {cell!r} in column {names[columns[place]]!r}, where a "
                    "plain number such as 1234.5 must be. Name a column of labels with --labels"
                )
        labels = None if label_column is None else cells[:, names.index(label_column)]
        return cells[:, columns].astype(np.float64), labels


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


def read_rows(source: str, label_column: str | None = None) -> tuple[Array, Array | None]:
    if is_table(source):
        return Table.read(Path(source)).rows_and_labels(label_column)
    rows = _read_array(source)
    return rows.reshape(len(rows), -1) if rows.ndim > 2 and rows.size else rows, None


def read_labels(source: str, count: int) -> Array:
    """Those in a CSV file stay text, and may stand under a header."""
    if is_table(source):
        labels = Table.read(Path(source)).cells
        labels = labels[1:] if len(labels) == count + 1 else labels
    else:
        labels = _read_array(source)
    if labels.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"it must hold one label for each of {count} rows, got shape {labels.shape}"
        )
    return labels.reshape(count)
