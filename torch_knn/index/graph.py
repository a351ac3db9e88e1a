"""The graph index. It only holds tensors; the work is in the `graph_index_*` operators."""

import operator
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_knn.index._base import Index, is_scripting, python_only, scriptable
from torch_knn.neighbors import Neighbors

AnyGraphIndex = TypeVar("AnyGraphIndex", bound="GraphIndex")


class GraphIndex(Index):
    """A graph of the rows, which a search walks towards its query.

    `GraphIndex.build` makes one from rows. The constructor makes an empty one, to load into.

    Args:
        dim: The rows' width.
        metric: `euclidean`, `sqeuclidean`, `cosine` or `inner_product`.
    """

    # In the operators' order: kParts in csrc/ops/index/graph/index.h.
    _PARTS = (
        "header",
        "row_bits",
        "inverse_norm_bits",
        "next_copies",
        "edges",
        "tree_orders",
        "tree_splits",
    )

    header: Tensor
    row_bits: Tensor
    inverse_norm_bits: Tensor
    next_copies: Tensor
    edges: Tensor
    tree_orders: Tensor
    tree_splits: Tensor

    def __init__(self, dim: int, metric: str = "euclidean") -> None:
        super().__init__(torch.ops.torch_knn.graph_index_empty(dim, metric))
        self.dim = operator.index(dim)
        self.metric = metric

    @classmethod
    def build(
        cls: type[AnyGraphIndex],
        x: Tensor,
        degree: int = 32,
        metric: str = "euclidean",
        seed: int = 0,
        recall: float = 0.95,
    ) -> AnyGraphIndex:
        """Stores a copy of the finite rows of `x` `[n, d]`, each with `degree` edges.

        Args:
            recall: The share of the true neighbours that searches find, unless they ask otherwise.
        """
        tensors = torch.ops.torch_knn.graph_index_build(x, degree, metric, seed, recall)
        index = cls(x.shape[1], metric)
        index._hold(tensors)
        return index

    def forward(
        self,
        query: Tensor,
        k: int,
        beam_width: int | None = None,
        corpus: Tensor | None = None,
        corpus_mask: Tensor | None = None,
        shortlist: int | None = None,
        query_group: Tensor | None = None,
        corpus_group: Tensor | None = None,
        same_group: bool = False,
        recall: float | None = None,
    ) -> Neighbors:
        return self.search(
            query,
            k,
            beam_width,
            corpus,
            corpus_mask,
            shortlist,
            query_group,
            corpus_group,
            same_group,
            recall,
        )

    @scriptable
    def search(
        self,
        query: Tensor,
        k: int,
        beam_width: int | None = None,
        corpus: Tensor | None = None,
        corpus_mask: Tensor | None = None,
        shortlist: int | None = None,
        query_group: Tensor | None = None,
        corpus_group: Tensor | None = None,
        same_group: bool = False,
        recall: float | None = None,
    ) -> Neighbors:
        """The k nearest rows that it finds, by (distance, index).

        Args:
            query: `[..., n, d]`. Distances are differentiable in it.
            beam_width: How many near rows the walk follows, if that is more than k. By default,
                as many as the recall needs.
            corpus: The rows as they are now. A shortlist is measured and ordered against them,
                and gradients reach them too.
            corpus_mask: One bool a row; only true ones are returned.
            shortlist: With `corpus`, its length. By default 2 k + 8.
            query_group: With `corpus_group`, which has one integer a row, as for `knn`.
            same_group: Keep only the pairs in the same group, instead of skipping those.
            recall: The share of the true neighbours to find. By default that of `build`. It is
                not used if `beam_width` is given.
        """
        distances, indices = torch.ops.torch_knn.graph_index_search(
            self._handles(),
            self.metric,
            query,
            k,
            beam_width,
            corpus,
            corpus_mask,
            shortlist,
            query_group,
            corpus_group,
            same_group,
            recall,
        )
        return Neighbors(distances, indices)

    @scriptable
    def __len__(self) -> int:
        return self._handles()[1].shape[0]

    def tensors(self) -> list[Tensor]:
        """The index as it is now, as the `graph_index_*` operators take it."""
        if not is_scripting():
            return self._value() if torch.compiler.is_compiling() else self._snapshot()
        return self._handles()

    def _handles(self) -> list[Tensor]:
        if not is_scripting():
            return self._value()
        return [
            self.header,
            self.row_bits,
            self.inverse_norm_bits,
            self.next_copies,
            self.edges,
            self.tree_orders,
            self.tree_splits,
        ]

    def _settings(self) -> dict[str, Any]:
        return {"dim": self.dim, "metric": self.metric}

    @python_only
    def _restored(self, tensors: list[Tensor]) -> list[Tensor]:
        return list(torch.ops.torch_knn.graph_index_restore(tensors, self.metric, self.dim))
