"""What a fitted UMAP does with its training rows: place new ones, link them, and map back."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import embedding_bag

from torch_knn import _sparse_rows
from torch_knn._inputs import ArrayLike
from torch_knn.neighbors import Neighbors, knn
from torch_knn.umap._copies import folded_columns
from torch_knn.umap._distances import on_globe
from torch_knn.umap._graph import TrainingGraph
from torch_knn.umap._metric import Metric, rows_for
from torch_knn.umap._neighbors import nearest_entries
from torch_knn.umap._sphere import as_points
from torch_knn.umap._strays import has_no_neighbor
from torch_knn.umap.placement import (
    LEAST_NEIGHBORS,
    UMAPTransform,
    by_row,
    place,
    residuals_of,
    signatures_of,
    with_self,
)

_INVERSE_NEIGHBORS = 20
_SETTINGS = ("k", "metric", "p", "a", "b", "reach", "output_metric")


@dataclass(frozen=True)
class FittedMap:
    module: UMAPTransform
    metric: Metric

    @classmethod
    def of(
        cls,
        data: ArrayLike,
        graph: TrainingGraph,
        points: Tensor,
        curve: tuple[float, float],
        reach: float,
        space: str,
    ) -> "FittedMap":
        """`points` are the vertices'. A row that is none still has to be placed."""
        metric = graph.metric
        if metric.name == "precomputed":
            rows = signatures_of(data, graph.neighbors)
        else:
            rows = data if data.is_sparse else graph.data
        found = with_self(graph.neighbors)
        module = UMAPTransform(
            rows,
            torch.zeros_like(graph.vertices, dtype=torch.bool).index_fill(0, graph.rows, True),
            by_row(points, graph.vertices),
            by_row(residuals_of(points, found, *curve, reach), graph.vertices),
            found.indices.shape[1],
            metric.name,
            metric.p,
            *curve,
            reach,
            metric.whitening,
            space,
        )
        if module.k < LEAST_NEIGHBORS and isinstance(data, Tensor):
            module._measure_residuals(metric, data if metric.name == "precomputed" else None)
        return cls(module, metric)

    def neighbors(self, data: ArrayLike, k: int) -> Neighbors:
        if self.metric.name == "precomputed":
            return nearest_entries(data, k, self.module.is_vertex)
        rows = self.module.rows
        if _sparse_rows.is_nearly_dense(rows):
            data, rows = (rows_for(part.to_dense(), self.metric.name) for part in (data, rows))
        return self.metric.nearest(data, rows, k, self.module.is_vertex)

    def points_of(self, data: ArrayLike) -> tuple[Tensor, int]:
        """As the module, in bounded memory and for any kind of input; and how many strayed."""
        module = self.module
        found = self.neighbors(data, module.k)
        is_tensor = isinstance(data, Tensor)
        points = place(
            module._usable(found), module.embedding, module.a, module.b, module.residuals
        )
        if module._has_signatures() and is_tensor:
            points = module._with_training_rows(points, data)
        elif module._has_signatures():
            points = module._at_rows(
                points, module._rows_signed(folded_columns(data, module.rows.shape[1]))
            )
        strays = int(has_no_neighbor(found, module.reach, module.metric).sum())
        if strays > 0:
            points = module._with_strays_apart(
                points, found, data if is_tensor else found.distances
            )
        return points, strays

    def memberships_of(
        self, data: ArrayLike, k: int, local_connectivity: float
    ) -> sparse.csr_matrix:
        """How strongly each new row holds each training row, by umap-learn's rule."""
        distances, indices = self.neighbors(data, k)
        distances = distances.detach().double()
        distances = distances.masked_fill(distances >= self.module.reach, math.inf)
        # The nearest takes the place of the row itself.
        shares = torch.ops.torch_knn._umap_memberships(distances, max(local_connectivity - 1, 0))[2]
        excess = (distances - (shares * distances.nan_to_num(posinf=0)).sum(1, keepdim=True)).relu()
        sharpness = torch.ops.torch_knn._umap_memberships(excess[:, 1:], 0)[1]
        is_edge = excess.isfinite()
        weights = (-sharpness * excess).exp()[is_edge].float().cpu().numpy()
        offsets = np.append(0, is_edge.sum(1).cumsum(0).cpu().numpy())
        shape = len(distances), len(self.module.is_vertex)
        return sparse.csr_matrix(
            (weights, indices[is_edge].cpu().numpy(), offsets), shape
        ).sorted_indices()

    def rows_at(self, positions: Tensor) -> Tensor:
        """A mean of the training rows nearby, whose weights fall to 0 at the last of them."""
        module, points = self.module, as_points(positions, self.module.output_metric)
        found = knn(
            points.double(),
            module.embedding,
            _INVERSE_NEIGHBORS,
            "sqeuclidean",
            corpus_mask=module.is_vertex,
        )
        is_padding = found.indices < 0
        squares = found.distances.masked_fill(is_padding, 0)
        reach = squares.amax(1, keepdim=True) * (1 + 3 * is_padding[:, -1:])
        weights = (
            (1 + 1e-9 - squares / reach.masked_fill(reach == 0, 1))
            .square()
            .masked_fill(is_padding, 0)
        )
        weights = weights / weights.sum(1, keepdim=True).clamp_min(1e-300)
        is_globe = self.metric.name == "haversine"
        dtype = torch.promote_types(module.rows.dtype, torch.float32)
        rows = on_globe(module.rows) if is_globe else module.rows.to(dtype)
        means = embedding_bag(
            found.indices.clamp_min(0), rows, mode="sum", per_sample_weights=weights.to(rows.dtype)
        )
        if not is_globe:
            return means
        x, y, z = means.unbind(1)
        return torch.stack([z.atan2(x.hypot(y)), y.atan2(x)], 1).to(dtype)

    def state(self) -> dict[str, Any]:
        """The module's arguments, with sparse rows in parts."""
        state = {name: getattr(self.module, name) for name in _SETTINGS} | dict(
            self.module.named_buffers()
        )
        if self.module.rows.is_sparse:
            state["rows"] = _sparse_rows.to_parts(self.module.rows)
        return state


def module_from(state: dict[str, Any]) -> UMAPTransform:
    if isinstance(state["rows"], dict):
        state = state | {"rows": _sparse_rows.from_parts(state["rows"])}
    module = UMAPTransform(**state)
    if not module._is_consistent():
        raise ValueError("the stored model is damaged: its tensors do not fit one another")
    return module
