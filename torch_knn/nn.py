"""Searches and losses as modules. They have no learnable parameters, and can be scripted."""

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
    """A module that calls :func:`~torch_knn.knn` with a fixed k and metric.

    Args:
        k: The number of neighbours for each query.
        metric: The name of the distance, as in :func:`~torch_knn.knn`.
        p: The exponent of the `"minkowski"` metric.
    """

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
        """Finds the k nearest corpus rows of each query, as :func:`~torch_knn.knn` does.

        Args:
            query: The rows whose neighbours are wanted, `[..., n, d]`.
            corpus: The rows to search, `[..., m, d]`.
            query_ptr: The offsets of a ragged batch of queries, `[B + 1]`.
            corpus_ptr: The offsets of the same batch in the corpus, `[B + 1]`.
            query_mask: Which queries take part, `[..., n]`.
            corpus_mask: Which corpus rows take part, `[..., m]`.
            query_group: The group of each query, `[..., n]`. A query skips its own group.
            corpus_group: The group of each corpus row, `[..., m]`.
            same_group: If true, a query searches only its own group, instead of skipping it.
            largest: If true, finds the k farthest rows, farthest first.

        Returns:
            A :class:`~torch_knn.Neighbors` tuple of distances and indices, both `[..., n, k]`.
        """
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
    """A module that calls :func:`~torch_knn.knn_graph` with a fixed k and metric.

    Its search is always exact.

    Args:
        k: The number of neighbours for each row.
        metric: The name of the distance, as in :func:`~torch_knn.knn`.
        p: The exponent of the `"minkowski"` metric.
    """

    def forward(
        self,
        x: Tensor,
        ptr: Tensor | None = None,
        mask: Tensor | None = None,
        group: Tensor | None = None,
        same_group: bool = False,
        include_self: bool = False,
    ) -> Neighbors:
        """Finds the k nearest other rows of each row, as :func:`~torch_knn.knn_graph` does.

        Args:
            x: The rows, `[..., n, d]`.
            ptr: The offsets of a ragged batch, `[B + 1]`.
            mask: Which rows take part, `[..., n]`.
            group: The group of each row, `[..., n]`. A row skips its own group.
            same_group: If true, a row searches only its own group, instead of skipping it.
            include_self: If true, a row may be its own neighbour.

        Returns:
            A :class:`~torch_knn.Neighbors` tuple of distances and indices, both `[..., n, k]`.
        """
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
    """UMAP's loss for a batch of rows and their embedding.

    Each call builds the fuzzy graph of the batch itself, and returns :func:`torch_knn.umap.loss` of
    the embedding on that graph. Use it to train a network whose output should be a UMAP layout.

    Args:
        n_neighbors: The size of each row's neighbourhood, which counts the row itself. It is at
            least 2.
        min_dist: How closely neighbours may pack in the embedding, as in :class:`~torch_knn.UMAP`.
        spread: The scale of the embedding, as in :class:`~torch_knn.UMAP`.
        metric: The distance between rows, which is any metric of :func:`~torch_knn.knn` except
            `"inner_product"`.
        negative_sample_rate: The number of negative samples for each edge.
        repulsion_strength: The weight of the negative samples in the loss.
        seed: The seed of the negative samples. By default each call draws new ones.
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
        """Computes the loss of a batch.

        Args:
            x: The rows, `[n, ...]`. All dimensions after the first are flattened.
            embedding: The position of each row, `[n, c]`.

        Returns:
            The loss as a scalar tensor, which is differentiable in both `x` and `embedding`. It is
            NaN if a row of either holds NaN.
        """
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
