"""Following what a user has done to `embedding_`, such as centring, turning or scaling it."""

import math

import numpy as np
import torch
from torch import Tensor

from torch_knn._inputs import ArrayLike


def edited_positions(embedding: ArrayLike, fitted: Tensor) -> Tensor | None:
    """`embedding` as a tensor like `fitted`, or None if they are equal.

    A row that the user has hidden with NaN moves as the others did.
    """
    given = (
        embedding if isinstance(embedding, Tensor) else torch.from_numpy(np.array(embedding, "f4"))
    )
    edited = given.detach().to(fitted)
    if edited.dim() != 2 or len(edited) != len(fitted) or edited.shape[1] == 0:
        raise ValueError(
            f"embedding_ must keep a position for each of the {len(fitted)} training rows, got "
            f"shape {list(edited.shape)}"
        )
    is_shown = edited.isfinite().all(1, keepdim=True)
    if edited.shape == fitted.shape and torch.equal(
        edited.where(is_shown, 0), fitted.where(is_shown, 0)
    ):
        return None
    matrix, shift = affine_map(fitted[is_shown[:, 0]], edited[is_shown[:, 0]])
    return edited.where(is_shown, (fitted.double() @ matrix + shift).to(fitted))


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
