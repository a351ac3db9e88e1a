"""A fitted UMAP's `transform`, as a module."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_knn.neighbors import Neighbors, gather_neighbors, knn
from torch_knn.umap._neighbors import nearest_columns, within_reach
from torch_knn.umap.functional import transform

# Of neighbours' coordinates in one call of `transform`, which bounds its scratch.
_CHUNK_VALUES = 2**24


class UMAPTransform(torch.nn.Module):
    """Maps rows `[n, d]` to positions `[n, c]`, differentiably. A row with NaN gets NaN.

    With the metric `precomputed`, a row holds its distances to the training rows.
    """

    rows: Tensor
    is_vertex: Tensor
    embedding: Tensor
    residuals: Tensor

    def __init__(
        self,
        rows: Tensor,
        is_vertex: Tensor,
        embedding: Tensor,
        residuals: Tensor,
        k: int,
        metric: str,
        p: float,
        a: float,
        b: float,
        reach: float,
    ) -> None:
        super().__init__()
        self.register_buffer("rows", rows)
        self.register_buffer("is_vertex", is_vertex)
        self.register_buffer("embedding", embedding)
        self.register_buffer("residuals", residuals)
        self.k = k
        self.metric = metric
        self.p = p
        self.a = a
        self.b = b
        self.reach = reach

    def _is_consistent(self) -> bool:
        return (
            self.rows.dim() == self.embedding.dim() == 2
            and self.rows.shape[:1] == self.embedding.shape[:1] == self.is_vertex.shape
            and self.residuals.shape == self.embedding.shape
            and self.residuals.is_floating_point()
            and self.embedding.is_floating_point()
            and self.is_vertex.dtype == torch.bool
        )

    def forward(self, x: Tensor) -> Tensor:
        width = self.rows.shape[0 if self.metric == "precomputed" else 1]
        if x.dim() != 2 or x.shape[1] != width:
            raise ValueError(f"x must have shape [rows, {width}], got {x.shape}")
        if self.metric == "precomputed":
            found = nearest_columns(x, self.k, self.is_vertex)
        else:
            query = x != 0 if self.rows.dtype == torch.bool else x
            found = knn(query, self.rows, self.k, self.metric, self.p, corpus_mask=self.is_vertex)
        found = within_reach(found, self.reach)
        positions = transform(
            found.distances, found.indices, self.embedding, self.a, self.b, self.residuals
        )
        return positions.masked_fill(~x.isfinite().all(1, keepdim=True), torch.nan)

    def extra_repr(self) -> str:
        return f"rows={len(self.rows)}, k={self.k}, metric={self.metric!r}"


def place(
    found: Neighbors, embedding: Tensor, a: float, b: float, residuals: Tensor | None = None
) -> Tensor:
    """`transform`, for any number of rows."""
    size = max(1, _CHUNK_VALUES // max(1, found.indices.shape[1] * embedding.shape[1]))
    chunks = zip(found.distances.split(size), found.indices.split(size), strict=True)
    return torch.cat([transform(*chunk, embedding, a, b, residuals) for chunk in chunks]).float()


def residuals_of(
    embedding: Tensor, neighbors: Neighbors, a: float, b: float, reach: float
) -> Tensor:
    """What `transform` lacks to return the fitted rows, given their neighbours without self."""
    own = torch.arange(len(embedding), device=embedding.device)[:, None]
    found = Neighbors(pad(neighbors.distances, (1, 0)), torch.cat([own, neighbors.indices], 1))
    return embedding - place(within_reach(found, reach), embedding, a, b)


def by_row(values: Tensor, vertices: Tensor) -> Tensor:
    """Values of vertices, for each row; 0 for a row that has none."""
    return gather_neighbors(values, vertices[:, None])[:, 0]
