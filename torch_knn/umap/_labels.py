"""The labels that supervise a fit, as checked class codes."""

import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_knn._inputs import ArrayLike

UNLABELLED = -1


def read_labels(labels: ArrayLike, count: int, device: torch.device) -> Tensor:
    """Classes as int64 codes, where UNLABELLED stays what it is."""
    if isinstance(labels, Tensor):
        labels = labels.detach().cpu()
        labels = labels.double() if labels.is_floating_point() else labels
    values = np.asarray(labels)
    if values.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"y must hold one label for each of {count} rows, got shape {values.shape}"
        )
    values = values.reshape(count)
    is_hidden = np.ma.getmaskarray(labels).reshape(count) if np.ma.isMaskedArray(labels) else False
    if np.any(is_hidden):
        values = np.where(is_hidden, UNLABELLED, values.astype(object))
    if values.dtype.kind in "fO":
        _refuse_missing_labels(values)
    if values.dtype.kind == "f" and (values != values.round()).any():
        warnings.warn(
            "y has fractions, but UMAP takes each value for a class. For a continuous target, "
            "pass target_metric='euclidean'.",
            stacklevel=2,
        )
    if values.dtype.kind == "O":
        # Such labels need not have an order.
        numbers: dict[object, int] = {}
        codes = np.array([numbers.setdefault(value, len(numbers)) for value in values])
    else:
        codes = np.unique(values, return_inverse=True)[1]
    # A -1 among text often becomes text itself.
    if values.dtype.kind in "OSUT":
        codes[[value in ("-1", b"-1") for value in values.tolist()]] = UNLABELLED
    if values.dtype.kind in "Oif":
        codes[values == UNLABELLED] = UNLABELLED
    return torch.from_numpy(codes).to(device, torch.int64)


def _refuse_missing_labels(values: NDArray[Any]) -> None:
    if values.dtype.kind == "f":
        is_missing = np.isnan(values)
    else:
        # Only True counts as equal to itself: pandas' NA is neither equal nor unequal.
        is_missing = np.array([v is None or str(v == v) != "True" for v in values])
    if is_missing.any():
        raise ValueError(
            f"y must mark an unknown label with {UNLABELLED}, got NaN or None in row "
            f"{is_missing.argmax()}"
        )
