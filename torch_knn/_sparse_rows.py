"""Sparse rows as the estimators hold them: coalesced COO tensors.

Of PyTorch's sparse layouts, only that one can be deep-copied, joined and indexed by row.
"""

import math
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import embedding_bag

# With at least this share of its values stored, a matrix is searched more quickly as a dense one.
_DENSE_SHARE = 1 / 16


def from_scipy(matrix: "sparse.spmatrix | sparse.sparray") -> Tensor:
    """A copy, with its values in float32 or float64."""
    is_narrow = np.can_cast(matrix.dtype, np.float32)
    rows = sparse.csr_matrix(matrix, dtype=np.float32 if is_narrow else np.float64, copy=True)
    rows.sum_duplicates()
    entries = rows.tocoo(copy=False)
    return assembled(
        torch.from_numpy(np.stack([entries.row, entries.col], dtype=np.int64)),
        torch.from_numpy(entries.data),
        rows.shape,
    )


def assembled(places: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    # The argument check_invariants would do the same, but warns that it is unset.
    with torch.sparse.check_sparse_tensor_invariants():
        return torch.sparse_coo_tensor(places, values, shape, is_coalesced=True)


def is_nearly_dense(rows: "Tensor | sparse.spmatrix | sparse.sparray") -> bool:
    """False for rows that are dense already."""
    if isinstance(rows, Tensor) and rows.layout == torch.strided:
        return False
    stored = rows._nnz() if isinstance(rows, Tensor) else rows.nnz
    return bool(stored >= _DENSE_SHARE * math.prod(rows.shape))


def take_rows(rows: Tensor, chosen: Tensor) -> Tensor:
    """Of dense or sparse rows, differentiably. It takes time for the chosen ones alone."""
    if not rows.is_sparse:
        return rows[chosen]
    owners, columns = rows.indices()
    begins, ends = (torch.searchsorted(owners, chosen + shift) for shift in (0, 1))
    new_owners = torch.repeat_interleave(ends - begins)
    shifts = ends - (ends - begins).cumsum(0)
    entries = torch.arange(len(new_owners), device=rows.device) + shifts[new_owners]
    places = torch.stack([new_owners, columns[entries]])
    return assembled(places, rows.values()[entries], (len(chosen), rows.shape[1]))


def _offsets(rows: Tensor) -> Tensor:
    """Where each row's stored values begin, and where the last ones end."""
    return torch.searchsorted(rows.indices()[0], torch.arange(len(rows) + 1, device=rows.device))


def multiply(rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows @ matrix`. On CUDA, PyTorch's own sparse product may differ from run to run."""
    if not rows.is_sparse:
        return rows @ matrix
    columns, offsets = rows.indices()[1], _offsets(rows)[:-1]
    return embedding_bag(columns, matrix, offsets, mode="sum", per_sample_weights=rows.values())


def to_parts(rows: Tensor) -> dict[str, Any]:
    """As CSR, which is the smallest to store."""
    columns = rows.indices()[1]
    return {
        "offsets": _offsets(rows).cpu(),
        "columns": (columns.int() if rows.shape[1] <= 2**31 else columns.clone()).cpu(),
        "values": rows.values().cpu(),
        "width": rows.shape[1],
    }


def from_parts(parts: dict[str, Any]) -> Tensor:
    counts = parts["offsets"].diff()
    try:
        places = torch.stack([torch.repeat_interleave(counts), parts["columns"].long()])
        return assembled(places, parts["values"], (len(counts), parts["width"]))
    except RuntimeError as error:
        raise ValueError(
            f"the stored model is damaged: its sparse rows are not valid: {error}"
        ) from None
