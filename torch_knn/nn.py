"""Searches and losses as scriptable modules."""

import operator

import torch
from torch import Tensor

from torch_knn._metrics import greatest_distance, no_rows
from torch_knn.neighbors import Neighbors, knn, knn_graph
from torch_knn.umap.functional import curve_parameters, fuzzy_graph, loss

__all__ = ["KNN", "KNNGraph", "UMAPLoss"]


class _Search(torch.nn.Module):
    def __init__(self, k: int, metric: str = "euclidean", p: float = 2.0) -> None:
        super().__init__()
        # A search without data refuses bad arguments now, rather than at the first call.
        knn_graph(no_rows(metric), k, metric, p)
        self.p = float(p)
        self.k = int(k)
        self.metric = metric

    def extra_repr(self) -> str:
        return f"k={self.k}, metric={self.metric!r}"


class KNN(_Search):
    """`torch_knn.knn` with a fixed k and metric."""

    def forward(
        self,
        query: Tensor,
        corpus: Tensor,
        query_ptr: Tensor | None = None,
        corpus_ptr: Tensor | None = None,
        query_mask: Tensor | None = None,
        corpus_mask: Tensor | None = None,
        query_group: Tensor | None = None,
        corpus_group: Tensor | None = None,
        same_group: bool = False,
        largest: bool = False,
    ) -> Neighbors:
        return knn(
            query,
            corpus,
            self.k,
            self.metric,
            self.p,
            query_ptr=query_ptr,
            corpus_ptr=corpus_ptr,
            query_mask=query_mask,
            corpus_mask=corpus_mask,
            query_group=query_group,
            corpus_group=corpus_group,
            same_group=same_group,
            largest=largest,
        )


class KNNGraph(_Search):
    """`torch_knn.knn_graph` with a fixed k and metric."""

    def forward(
        self,
        x: Tensor,
        ptr: Tensor | None = None,
        mask: Tensor | None = None,
        group: Tensor | None = None,
        same_group: bool = False,
        include_self: bool = False,
    ) -> Neighbors:
        return knn_graph(
            x,
            self.k,
            self.metric,
            self.p,
            ptr=ptr,
            mask=mask,
            group=group,
            same_group=same_group,
            include_self=include_self,
        )


class UMAPLoss(torch.nn.Module):
    """UMAP's loss on a batch's own graph, differentiable in both the rows and their embedding.

    `n_neighbors` counts the row itself. Without a seed, each call draws new negative samples.
    """

    seed: int | None

    def __init__(
        self,
        n_neighbors: int = 15,
        min_dist: float = 0.1,
        spread: float = 1.0,
        metric: str = "euclidean",
        negative_sample_rate: int = 5,
        repulsion_strength: float = 1.0,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        if n_neighbors < 2:
            raise ValueError(f"n_neighbors must be at least 2, got {n_neighbors}")
        if metric == "inner_product":
            raise ValueError("metric must be a distance for UMAP, got 'inner_product'")
        self.n_neighbors = operator.index(n_neighbors)
        self.a, self.b = curve_parameters(min_dist, spread)
        self.metric = metric
        self.negative_sample_rate = operator.index(negative_sample_rate)
        self.repulsion_strength = float(repulsion_strength)
        self.seed = None if seed is None else operator.index(seed)
        # A call without data refuses bad arguments now.
        UMAPLoss.forward(self, no_rows(metric), no_rows("euclidean"))

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        """`x` is `[n, ...]` and `embedding` is `[n, c]`."""
        if x.dim() < 2 or embedding.dim() != 2 or x.shape[0] != embedding.shape[0]:
            raise ValueError(
                "x [n, ...] and embedding [n, c] must have the same rows, got "
                f"{x.shape} and {embedding.shape}"
            )
        distances, indices = knn_graph(x.flatten(1), self.n_neighbors - 1, self.metric)
        is_far = distances >= greatest_distance(self.metric)
        edge_index, weights = fuzzy_graph(distances.masked_fill(is_far, torch.inf), indices)
        # A row without any edge must show its NaN too.
        return (0 * embedding.detach()).sum() + loss(
            embedding,
            edge_index,
            weights,
            self.a,
            self.b,
            self.negative_sample_rate,
            self.repulsion_strength,
            self.seed,
        )

    def extra_repr(self) -> str:
        return f"n_neighbors={self.n_neighbors}, metric={self.metric!r}"
