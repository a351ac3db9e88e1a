"""What users pass to an estimator, as checked tensors."""

import math
import os
import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from sklearn.utils import check_array
from torch import Tensor
from torch.autograd import forward_ad

from torch_knn import _sparse_rows
from torch_knn._metrics import BINARY_METRICS
from torch_knn.diagnostics import can_use_cuda

ArrayLike = Any
"""A tensor, a NumPy array, a DataFrame, a list or a SciPy sparse matrix."""

# Outside this range of sizes, float32 may not hold the squares of differences.
_FLOAT32_SIZES = 1e-10, 1e16
# Of the largest distance. A recipe such as 1 - cos can round to just below 0.
_ROUNDING = 1e-5


def choose_device(asked: str | torch.device | None, data: ArrayLike) -> torch.device:
    if asked is None:
        asked = data.device if isinstance(data, Tensor) else "cuda" if can_use_cuda() else "cpu"
    try:
        device = torch.device(asked)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device must name the CPU or a CUDA device, got {asked!r}") from error
    if not is_present(device):
        raise ValueError(f"device must be the CPU or a CUDA device that is present, got '{device}'")
    return device


def is_present(device: torch.device) -> bool:
    if device.type == "cuda":
        return can_use_cuda() and (device.index or 0) < torch.cuda.device_count()
    return device.type == "cpu"


def _refuse_text_columns(data: ArrayLike, name: str) -> None:
    """Names the columns of a DataFrame, which a failed conversion would not."""
    if not (hasattr(data, "iloc") and hasattr(data, "columns")):
        return
    for place, dtype in enumerate(data.dtypes):
        if dtype.kind in "biuf":
            continue
        try:
            if dtype.kind in "mM":
                raise TypeError
            data.iloc[:, place].to_numpy(float, na_value=np.nan)
        except (TypeError, ValueError):
            raise ValueError(
                f"{name} must hold numbers, got text or other values ({dtype}) in column "
                f"{data.columns[place]!r}"
            ) from None


def _memory_of(device: torch.device) -> int:
    room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if device.type == "cuda":
        return min(room, int(torch.cuda.get_device_properties(device).total_memory))
    return room


def check_dense_size(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, name: str
) -> None:
    rows, columns = shape
    room, needed = _memory_of(device), dtype.itemsize * rows * columns
    # The search needs room for a copy.
    if 2 * needed > room:
        raise ValueError(
            f"{name} is sparse, and as a dense {rows} x {columns} matrix it would take "
            f"{needed / 2**30:,.1f} GiB, over half of the {room / 2**30:,.1f} GiB of memory. "
            "Reduce its width first, for example with TruncatedSVD."
        )


def _dense_dtype(matrix: "sparse.spmatrix", device: torch.device) -> torch.dtype:
    """float32 if it holds the values; or if float64 has no room, and it keeps the rows distinct."""
    wide = matrix.tocsr().astype(np.float64)
    with np.errstate(over="ignore"):
        narrow = wide.astype(np.float32)
    if np.array_equal(wide.data, narrow.data):
        return torch.float32
    if 2 * 8 * wide.shape[0] * wide.shape[1] <= _memory_of(device):
        return torch.float64
    mixture = np.random.default_rng(0).normal(size=wide.shape[1])
    is_kept = len(np.unique(narrow @ mixture)) >= len(np.unique(wide @ mixture))
    return torch.float32 if is_kept else torch.float64


def _share(array: NDArray[Any]) -> Tensor:
    if array.dtype not in (np.float32, np.float64, np.uint8) or min(array.strides) < 0:
        with np.errstate(over="ignore"):
            array = array.astype(np.float32 if array.itemsize < 4 else np.float64)
    with warnings.catch_warnings():
        # Nothing writes to it.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(np.require(array, requirements="A"))


def _check_tensor(data: Tensor, name: str) -> None:
    if data.is_complex():
        raise ValueError(f"{name} must hold real numbers, got {data.dtype}")
    if data.dim() != 2 or 0 in data.shape:
        raise ValueError(
            f"{name} must be a 2D array of at least one row and one column, got a "
            f"{data.dim()}D array of shape {list(data.shape)}"
        )


def _checked_size(rows: Tensor, name: str, allows_infinity: bool = False) -> float:
    """The greatest magnitude, which must be finite."""
    values = rows.values() if rows.is_sparse else rows
    # The extremes take one pass and no memory, and NaN reaches them.
    size = float(torch.stack(tuple(values.aminmax())).abs().max()) if values.numel() else 0
    if math.isfinite(size) or (allows_infinity and size == math.inf):
        return size
    place = int((values.isnan() if allows_infinity else ~values.isfinite()).byte().argmax())
    row, column = (
        rows.indices()[:, place].tolist() if rows.is_sparse else divmod(place, rows.shape[1])
    )
    fault = (
        "NaN" if values.flatten()[place].isnan() else "infinity, or a value too large for float32,"
    )
    raise ValueError(f"{name} must be finite, got {fault} in row {row}, column {column}")


def _float32_serves(given: Tensor, rounded: Tensor, size: float) -> bool:
    least, greatest = _FLOAT32_SIZES
    is_exact = given.itemsize < 4 or given.dtype == torch.float32
    return (size == 0 or least < size < greatest) and (
        is_exact or torch.equal(rounded.to(given.dtype), given)
    )


def _refuse_merged_integers(data: Tensor | NDArray[Any], name: str) -> None:
    """Timestamps in nanoseconds have more digits than float64."""
    is_wide = data.dtype == torch.int64 if isinstance(data, Tensor) else data.dtype.kind in "iu"
    if not is_wide or max(-int(data.min()), int(data.max())) <= 2**53:
        return
    exact = data.cpu().numpy() if isinstance(data, Tensor) else data
    if len(np.unique(exact.astype(np.float64), axis=0)) < len(np.unique(exact, axis=0)):
        raise ValueError(
            f"{name} has integers so large that float64 cannot tell some rows apart. Subtract an "
            "offset, such as the earliest time, first."
        )


def read_rows(
    data: ArrayLike,
    device: torch.device,
    name: str = "X",
    copy: bool = False,
    dtype: torch.dtype | None = None,
    allows_infinity: bool = False,
) -> Tensor:
    """A finite matrix, by default in float32 unless that would lose anything.

    Unless copied, it may be shared.
    """
    if isinstance(data, Tensor):
        _check_tensor(data, name)
        if data.layout != torch.strided:
            check_dense_size(
                data.shape, torch.promote_types(data.dtype, dtype or torch.float32), device, name
            )
        given = data.to_dense()
        if dtype is None:
            _refuse_merged_integers(given, name)
    else:
        _refuse_text_columns(data, name)
        if np.ma.is_masked(data):
            raise ValueError(f"{name} must have no missing values, got a masked array with some")
        array = check_array(data, accept_sparse=True, ensure_all_finite=False, input_name=name)
        if sparse.issparse(array):
            dense_dtype = dtype or _dense_dtype(array, device)
            check_dense_size(array.shape, dense_dtype, device, name)
            array = array.astype(np.float64 if dense_dtype == torch.float64 else np.float32)
            array = array.toarray()
        if array.dtype.kind not in "biufO":
            raise ValueError(f"{name} must hold numbers, got {array.dtype}")
        if dtype is None:
            _refuse_merged_integers(array, name)
        given = _share(array)
    moved = given.to(device)
    rows = moved.to(dtype or torch.float32).contiguous()
    size = _checked_size(rows.detach(), name, allows_infinity)
    if dtype is None and not _float32_serves(moved.detach(), rows.detach(), size):
        rows = moved.double().contiguous()
    return rows.clone() if copy and rows.data_ptr() == given.data_ptr() else rows


def is_differentiated(data: ArrayLike) -> bool:
    """In reverse or in forward mode."""
    if not isinstance(data, Tensor):
        return False
    has_tangent = data.layout == torch.strided and forward_ad.unpack_dual(data).tangent is not None
    return has_tangent or (data.requires_grad and torch.is_grad_enabled())


def is_sparse(data: ArrayLike) -> bool:
    return data.layout != torch.strided if isinstance(data, Tensor) else bool(sparse.issparse(data))


def read_sparse_rows(
    data: ArrayLike, device: torch.device, dtype: torch.dtype | None = None
) -> Tensor:
    """As `read_rows`, but a sparse copy, of input that is sparse or dense."""
    if not is_sparse(data):
        dense = read_rows(data, device, dtype=dtype)
        # A gradient reaches stored values only, so zeros are stored too.
        pattern = torch.ones_like(dense) if dense.requires_grad else dense
        return dense.sparse_mask(pattern.to_sparse()).coalesce()
    if isinstance(data, Tensor):
        _check_tensor(data, "X")
        if data.dense_dim() > 0:
            return read_sparse_rows(data.to_dense(), device, dtype)
        given = data.to_sparse_coo().coalesce()
        stored = given.values()
    else:
        matrix = check_array(data, accept_sparse="csr", ensure_all_finite=False, input_name="X")
        given, stored = _sparse_rows.from_scipy(matrix), matrix.data
    if dtype is None and len(stored) > 0:
        _refuse_merged_integers(stored, "X")
    moved = given.to(device)
    rows: Tensor = moved.to(dtype or torch.float32, copy=True).coalesce()
    size = _checked_size(rows.detach(), "X")
    if dtype is None and not _float32_serves(moved.detach().values(), rows.detach().values(), size):
        rows = moved.to(torch.float64, copy=True).coalesce()
    return rows


def check_not_negative(rows: Tensor, metric: str) -> None:
    if ((rows.values() if rows.is_sparse else rows) < 0).any():
        raise ValueError(f"Negative values in data: X must have none for metric={metric!r}")


def for_metric(rows: Tensor, metric: str) -> Tensor:
    """Rows as a search by that metric takes them."""
    if metric == "hellinger":
        check_not_negative(rows, metric)
    if metric not in BINARY_METRICS or rows.is_sparse:
        return rows
    # Jaccard asks only what is present, as in umap-learn.
    if metric == "hamming" and ((rows != 0) & (rows != 1)).any():
        raise ValueError("X must hold only 0 and 1 for metric='hamming', got other values")
    return rows != 0


def read_distances(data: ArrayLike, device: torch.device) -> "Tensor | sparse.csr_matrix":
    """A sparse matrix stays sparse, since an entry that it lacks is no distance of 0.

    Such an entry is no neighbour, and nor is an infinite one.
    """
    if isinstance(data, Tensor) and data.layout != torch.strided:
        _check_tensor(data, "X")
        entries = data.detach().cpu().to_sparse_coo().coalesce()
        values, places = entries.values().float().numpy(), entries.indices().numpy()
        data = sparse.csr_matrix((values, tuple(places)), shape=tuple(data.shape))
    if sparse.issparse(data):
        matrix = check_array(
            data, accept_sparse="csr", dtype=np.float32, ensure_all_finite=False, input_name="X"
        )
        if np.isnan(matrix.data).any():
            raise ValueError("X must hold precomputed distances, got NaN")
        values = torch.from_numpy(np.append(matrix.data, 0))
    else:
        matrix = read_rows(data, device, dtype=torch.float32, allows_infinity=True)
        values = matrix.detach()
    least = float(values.min())
    if least < 0 and least < -_ROUNDING * float(values.nan_to_num(posinf=0).max()):
        raise ValueError(f"Negative values in data: X must hold precomputed distances, got {least}")
    return abs(matrix) if least < 0 else matrix
