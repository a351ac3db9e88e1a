"""Following what a user has done to `embedding_`, such as centring, turning or scaling it."""

import math

import numpy as np
import torch
from torch import Tensor

from torch_knn._inputs import ArrayLike, read_rows


def _are_equal(embedding: ArrayLike, fitted: Tensor) -> bool:
    """NaN equals itself here, since an encoder may have given it."""
    given = embedding if isinstance(embedding, Tensor) else torch.from_numpy(embedding.copy())
    return given.shape == fitted.shape and torch.allclose(given.to(fitted), fitted, 0, 0, True)


def edited_positions(embedding: ArrayLike, fitted: Tensor) -> Tensor | None:
    """`embedding` as a tensor like `fitted`; None if they are equal."""
    if isinstance(embedding, Tensor | np.ndarray) and _are_equal(embedding, fitted):
        return None
    edited = read_rows(embedding, fitted.device, "embedding_", True, torch.float32).detach()
    if len(edited) != len(fitted):
        raise ValueError(
            f"embedding_ must keep a position for each of the {len(fitted)} training rows, got "
            f"{len(edited)}"
        )
    return edited


def affine_map(fitted: Tensor, edited: Tensor) -> tuple[Tensor, Tensor]:
    """The float64 matrix and shift that bring `fitted @ matrix + shift` nearest to `edited`."""
    source, target = fitted.double(), edited.double()
    centred = source - source.mean(0)
    matrix = torch.linalg.pinv(centred.T @ centred, hermitian=True) @ (centred.T @ target)
    return matrix, target.mean(0) - source.mean(0) @ matrix


def magnification(fitted: Tensor, edited: Tensor) -> float:
    before, after = (float(x.double().var(0, correction=0).sum()) for x in (fitted, edited))
    # Bounded, so that float32 still holds the curve's parameters.
    return min(max(math.sqrt(after / before), 1e-9), 1e9) if before > 0 and after > 0 else 1.0
