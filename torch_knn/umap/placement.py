"""A fitted UMAP's `transform`, as a module."""

import math
from typing import Any

import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import pad

from torch_knn.neighbors import Neighbors, gather_neighbors, knn
from torch_knn.umap._copies import SIGNATURE_COLUMNS, folded_columns, sampled_columns
from torch_knn.umap._distances import nearest
from torch_knn.umap._edits import affine_map, magnification
from torch_knn.umap._metric import Metric
from torch_knn.umap._neighbors import nearest_columns, nearest_entries, within_reach
from torch_knn.umap._sphere import as_positions
from torch_knn.umap._strays import has_no_neighbor, scatter_around
from torch_knn.umap.functional import transform

# Of neighbours' coordinates in one call of `transform`, which bounds its scratch.
_CHUNK_VALUES = 2**24
# With fewer, `transform` would be all but a step function.
LEAST_NEIGHBORS = 8


class UMAPTransform(torch.nn.Module):
    """Maps rows `[n, d]` to positions `[n, c]`, differentiably. A row with NaN gets NaN.

    With the metric `precomputed`, a row holds its distances to the training rows, and `rows` holds
    what `signatures_of` gives. If `rows` are sparse, the input may be a sparse tensor too.
    """

    # Of state dicts. Version 1 goes with formats 1 and 2 of the estimator.
    _version = 2

    rows: Tensor
    is_vertex: Tensor
    embedding: Tensor
    residuals: Tensor
    whitening: Tensor | None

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
        whitening: Tensor | None = None,
        output_metric: str = "euclidean",
    ) -> None:
        super().__init__()
        self.register_buffer("rows", rows)
        self.register_buffer("is_vertex", is_vertex)
        self.register_buffer("embedding", embedding)
        self.register_buffer("residuals", residuals)
        self.register_buffer("whitening", whitening)
        self.k = k
        self.metric = metric
        self.p = p
        self.a = a
        self.b = b
        self.reach = reach
        self.output_metric = output_metric

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # Formats 1 and 2 had neither.
        if "output_metric" not in state:
            self.output_metric = "euclidean"
            self.register_buffer("whitening", None)
            self._migrate_residuals()

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        *others: Any,  # noqa: ANN401
    ) -> None:
        super()._load_from_state_dict(state, prefix, metadata, *others)
        if metadata.get("version") == 1:
            self._migrate_residuals()

    def _migrate_residuals(self) -> None:
        """Before format 3, they made up for another way of placing rows."""
        if self.metric != "precomputed" and not self.rows.is_meta:
            self._measure_residuals(Metric(self.metric, self.p, self.whitening))

    def _measure_residuals(self, metric: Metric, matrix: Tensor | None = None) -> None:
        """From a search of the training rows, or of their precomputed `matrix`."""
        self.k = max(self.k, LEAST_NEIGHBORS)
        if matrix is None:
            found = with_self(metric.graph(self.rows, self.k - 1, self.is_vertex))
        else:
            found = nearest_entries(matrix, self.k, self.is_vertex)
        residuals = residuals_of(self.embedding, found, self.a, self.b, self.reach)
        self.residuals.copy_(residuals * self.is_vertex[:, None])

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
        if not x.is_floating_point() and self.rows.is_floating_point():
            x = x.to(self.rows.dtype)
        x = self._in_layout(x)
        if self.metric == "precomputed":
            found = nearest_columns(x, self.k, self.is_vertex)
        else:
            query = x != 0 if self.rows.dtype == torch.bool else x
            found = nearest(
                query, self.rows, self.k, self.metric, self.p, self.whitening, self.is_vertex
            )
        distances, indices = self._usable(found)
        positions = transform(distances, indices, self.embedding, self.a, self.b, self.residuals)
        if self._has_signatures():
            positions = self._with_training_rows(positions, x)
        if self.reach < math.inf or self.metric in ("cosine", "correlation", "precomputed"):
            positions = self._with_strays_apart(positions, found, x)
        positions = as_positions(positions, self.output_metric)
        if x.is_sparse:
            return positions
        is_sound = x > -math.inf if self.metric == "precomputed" else x.isfinite()
        return positions.masked_fill(~is_sound.all(1, keepdim=True), torch.nan)

    def _in_layout(self, x: Tensor) -> Tensor:
        """That of `rows`."""
        if x.layout != torch.strided:
            return x.to_sparse() if self.rows.is_sparse else x.to_dense()
        if not self.rows.is_sparse:
            return x
        # A gradient reaches stored values only, so zeros are stored too.
        return x.sparse_mask((torch.ones_like(x) if x.requires_grad else x).to_sparse())

    def _has_signatures(self) -> bool:
        return self.metric == "precomputed" and self.rows.shape[1] > 0

    def _usable(self, found: Neighbors) -> Neighbors:
        distances, indices = within_reach(found, self.reach)
        # At exactly 0, a row would be taken for that neighbour.
        return Neighbors(
            distances.clamp_min(1e-30) if self._has_signatures() else distances, indices
        )

    def _with_training_rows(self, positions: Tensor, x: Tensor) -> Tensor:
        rows = self._rows_signed(sampled_columns(x.detach(), self.rows.shape[1]))
        return self._at_rows(positions, rows.masked_fill(x.gather(1, rows.clamp_min(0)) != 0, -1))

    def _rows_signed(self, signatures: Tensor) -> Tensor:
        """`[n, 1]`: the training row that has each signature, or -1."""
        gaps, rows = knn(signatures.to(self.rows), self.rows, 1, "chebyshev")
        return rows.masked_fill(gaps != 0, -1)

    def _at_rows(self, positions: Tensor, rows: Tensor) -> Tensor:
        return torch.where(rows >= 0, gather_neighbors(self.embedding, rows)[:, 0], positions)

    def _with_strays_apart(self, positions: Tensor, found: Neighbors, x: Tensor) -> Tensor:
        values = x != 0 if self.rows.dtype == torch.bool else x
        apart = scatter_around(values, self.embedding, self.is_vertex, self.a, self.b)
        is_stray = has_no_neighbor(found, self.reach, self.metric)
        return torch.where(is_stray[:, None], apart.to(positions.dtype), positions)

    def _moved_to(self, embedding: Tensor) -> "UMAPTransform":
        """For other points of the same rows. After a shift, turn or scaling it maps alike."""
        matrix, _ = affine_map(self.embedding, embedding)
        return UMAPTransform(
            self.rows,
            self.is_vertex,
            embedding,
            (self.residuals.double() @ matrix).float(),
            self.k,
            self.metric,
            self.p,
            self.a / magnification(self.embedding, embedding) ** (2 * self.b),
            self.b,
            self.reach,
            self.whitening,
            self.output_metric,
        )

    def extra_repr(self) -> str:
        return f"rows={len(self.rows)}, k={self.k}, metric={self.metric!r}"


def signatures_of(distances: "Tensor | sparse.csr_matrix", neighbors: Neighbors) -> Tensor:
    """A few numbers by which `transform` knows a training row, if a distance of 0 is no proof."""
    n = distances.shape[0]
    if not (neighbors.distances == 0).any():
        return neighbors.distances.new_empty(n, 0)
    if isinstance(distances, Tensor):
        return sampled_columns(distances, min(SIGNATURE_COLUMNS, n))
    return folded_columns(distances, min(SIGNATURE_COLUMNS, n)).to(neighbors.distances.device)


def place(
    found: Neighbors, embedding: Tensor, a: float, b: float, residuals: Tensor | None = None
) -> Tensor:
    """`transform`, for any number of rows."""
    size = max(1, _CHUNK_VALUES // max(1, found.indices.shape[1] * embedding.shape[1]))
    chunks = zip(found.distances.split(size), found.indices.split(size), strict=True)
    return torch.cat([transform(*chunk, embedding, a, b, residuals) for chunk in chunks]).float()


def residuals_of(embedding: Tensor, found: Neighbors, a: float, b: float, reach: float) -> Tensor:
    """What `transform` lacks to return the fitted rows, given their neighbours."""
    return embedding - place(within_reach(found, reach), embedding, a, b)


def with_self(found: Neighbors) -> Neighbors:
    own = torch.arange(len(found.indices), device=found.indices.device)[:, None]
    return Neighbors(pad(found.distances, (1, 0)), torch.cat([own, found.indices], 1))


def by_row(values: Tensor, vertices: Tensor) -> Tensor:
    """Values of vertices, for each row; 0 for a row that has none."""
    return gather_neighbors(values, vertices[:, None])[:, 0]
