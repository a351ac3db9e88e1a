"""A metric that the user gives as a function."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_knn.neighbors import Neighbors, gather_neighbors
from torch_knn.umap._neighbors import nearest_columns

_BLOCK_VALUES = 2**22
# Chosen pairs are measured for so many queries at a time, against all of their neighbours.
_PAIR_QUERIES = 32

Array = NDArray[Any]


def _fill(
    function: Callable[..., float], settings: tuple[object, ...], x: Array, y: Array, matrix: Array
) -> None:
    for i in range(len(x)):
        for j in range(len(y)):
            matrix[i, j] = function(x[i], y[j], *settings)


class Function:
    """A function of two tensors of rows that returns their matrix of distances; or, as in
    umap-learn, one of two NumPy rows that returns a number, or a number and its gradient.
    """

    def __init__(self, given: Callable[..., Any], settings: dict[str, Any], rows: Tensor) -> None:
        self._given, self._settings = given, settings
        self.is_differentiable = self.has_parameters = False
        sample = rows[torch.arange(5, device=rows.device) % len(rows)].detach()
        try:
            with torch.enable_grad():
                result = given(sample[:2], sample[2:], **settings)
        except Exception as error:  # A function of two rows may fail on these in any way.
            outcome = repr(error)
        else:
            if isinstance(result, Tensor) and result.shape == (2, 3):
                self.is_differentiable, self.has_parameters = True, result.requires_grad
                return
            outcome = f"{type(result).__name__} of shape {list(getattr(result, 'shape', ()))}"
        try:
            self._fill = self._pair_loop(sample[0].cpu().numpy())
        except Exception as error:
            raise ValueError(
                "metric must map tensors [n, d] and [m, d] to distances [n, m], or two NumPy rows "
                f"to a number. With n = 2 and m = 3 it gave {outcome}, and with rows {error!r}"
            ) from error

    def _pair_loop(self, row: Array) -> Callable[[Array, Array, Array], None]:
        given, settings = self._given, self._settings
        has_gradient = isinstance(given(row, row, **settings), tuple)
        if not hasattr(given, "py_func"):
            function = partial(given, **settings)
            return partial(
                _fill, (lambda x, y: function(x, y)[0]) if has_gradient else function, ()
            )
        # numba compiled it, and from a compiled loop a call is a hundred times as quick.
        import numba

        bound = inspect.signature(given.py_func).bind(row, row, **settings)
        bound.apply_defaults()
        if has_gradient:
            return partial(
                numba.njit(_fill),
                numba.njit(lambda x, y, *rest: given(x, y, *rest)[0]),
                bound.args[2:],
            )
        return partial(numba.njit(_fill), given, bound.args[2:])

    def _matrix(self, query: Tensor, rows: Tensor) -> Tensor:
        dtype = torch.promote_types(query.dtype, rows.dtype)
        query, rows = query.to(dtype), rows.to(dtype)
        if self.is_differentiable:
            matrix: Tensor = self._given(query, rows, **self._settings).to(dtype)
        else:
            filled = np.empty((len(query), len(rows)))
            self._fill(query.detach().cpu().numpy(), rows.detach().cpu().numpy(), filled)
            matrix = torch.from_numpy(filled).to(query)
        # A recipe such as 1 - cos can round to just below 0.
        is_bad = ~(matrix >= -1e-5 * matrix.detach().nan_to_num(0, 0, 0).max().clamp_min(1))
        if is_bad.any():
            raise ValueError(
                "metric must return distances that are neither negative nor NaN, got "
                f"{matrix[is_bad][0]}"
            )
        return matrix.clamp_min(0)

    @torch.no_grad()
    def nearest(self, query: Tensor, rows: Tensor, k: int, mask: Tensor | None) -> Neighbors:
        blocks = query.split(max(1, _BLOCK_VALUES // len(rows)))
        parts = [nearest_columns(self._matrix(block, rows), k, mask) for block in blocks]
        return Neighbors(*(torch.cat(columns) for columns in zip(*parts, strict=True)))

    def _own_pairs(self, query: Tensor, others: Tensor) -> Tensor:
        """Only these: another pair's derivative may be NaN, which no factor of 0 removes."""
        dtype = torch.promote_types(query.dtype, others.dtype)
        measure = torch.vmap(partial(self._given, **self._settings))
        distances: Tensor = measure(query[:, None].to(dtype), others.to(dtype))
        return distances[:, 0].to(dtype).clamp_min(0)

    def between(self, query: Tensor, rows: Tensor, indices: Tensor) -> Tensor:
        others = gather_neighbors(rows, indices.where(indices >= 0, indices[:, :1]).clamp_min(0))
        if self.is_differentiable and torch.is_grad_enabled():
            return self._own_pairs(query, others).masked_fill(indices < 0, torch.inf)
        size = _PAIR_QUERIES if self.is_differentiable else 1
        parts = [
            self._matrix(block, chosen.flatten(0, 1)).unflatten(1, chosen.shape[:2]).diagonal().T
            for block, chosen in zip(query.split(size), others.split(size), strict=True)
        ]
        return torch.cat(parts).masked_fill(indices < 0, torch.inf)
