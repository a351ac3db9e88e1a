"""Graphs to and from SciPy, which is imported on first use."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from torch_knn.umap.functional import FuzzyGraph

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix, sparray, spmatrix

# Relative to the heaviest weight. umap-learn's float32 graphs are symmetric only to rounding.
_SYMMETRY_TOLERANCE = 1e-5


def to_scipy(graph: tuple[Tensor, Tensor], n: int) -> "csr_matrix":
    """Converts a graph to a symmetric SciPy matrix.

    Args:
        graph: A :class:`FuzzyGraph`, or any pair of `edge_index` `[2, E]` and `weights` `[E]`.
        n: The number of vertices.

    Returns:
        A CSR matrix `[n, n]` that holds each edge in both directions. Padding and edges of weight 0
        are left out.
    """
    from scipy import sparse

    edge_index, weights = (part.detach().cpu() for part in graph)
    if weights.dim() != 1 or edge_index.shape != (2, len(weights)):
        raise ValueError(
            "graph must hold an edge_index [2, edges] and weights [edges], got "
            f"{list(edge_index.shape)} and {list(weights.shape)}"
        )
    is_live = (edge_index != -1).all(0)
    ends = edge_index[:, is_live].numpy()
    if ends.size and not 0 <= ends.min() <= ends.max() < n:
        raise ValueError(
            f"edge_index must be -1 or below n = {n}, got {ends.min()} to {ends.max()}"
        )
    values = weights[is_live].to(torch.promote_types(weights.dtype, torch.float32)).numpy()
    half = sparse.csr_matrix((values, (ends[0], ends[1])), shape=(n, n))
    matrix = half + half.T - sparse.diags(half.diagonal(), shape=(n, n), dtype=half.dtype)
    return matrix.tocsr()


def from_scipy(matrix: "sparray | spmatrix") -> FuzzyGraph:
    """Converts a symmetric SciPy matrix to a graph.

    Args:
        matrix: A sparse matrix `[n, n]` of edge weights, such as the `graph_` of a fitted
            :class:`~torch_knn.UMAP`. Its diagonal is ignored.

    Returns:
        A :class:`FuzzyGraph` on the CPU, without padding.

    Raises:
        ValueError: If the matrix is not symmetric, or a weight is negative or not finite.
    """
    from scipy import sparse

    if not sparse.issparse(matrix):
        raise TypeError(f"matrix must be a SciPy sparse matrix, got {type(matrix).__name__}")
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"matrix must be square, got shape {matrix.shape}")
    whole = sparse.csr_matrix(matrix, dtype=np.float64 if matrix.dtype == float else np.float32)
    if not (np.isfinite(whole.data) & (whole.data >= 0)).all():
        raise ValueError("matrix must hold finite weights that are not negative")
    gap = abs(whole - whole.T).data.max(initial=0)
    if gap > _SYMMETRY_TOLERANCE * whole.data.max(initial=0):
        raise ValueError(f"matrix must be symmetric, but differs from its transpose by {gap:.3g}")
    upper = sparse.triu(whole, k=1, format="coo")
    upper.sum_duplicates()
    upper.eliminate_zeros()
    edge_index = torch.from_numpy(np.stack([upper.row, upper.col])).long()
    return FuzzyGraph(edge_index, torch.from_numpy(upper.data))
