"""Searches as scriptable modules."""

import torch
from torch import Tensor

from torch_knn.neighbors import Neighbors, knn, knn_graph

__all__ = ["KNN", "KNNGraph"]


class _Search(torch.nn.Module):
    def __init__(self, k: int, metric: str = "euclidean") -> None:
        super().__init__()
        # A search without data refuses bad arguments now, rather than at the first call.
        knn_graph(torch.empty(0, 1, device="meta"), k, metric)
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
            ptr=ptr,
            mask=mask,
            group=group,
            same_group=same_group,
            include_self=include_self,
        )
