"""The graph index. It only holds tensors; the work is in the `graph_index_*` operators."""

import operator
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_knn._tracing import is_scripting
from torch_knn.index._base import Index, python_only, scriptable
from torch_knn.neighbors import Neighbors

AnyGraphIndex = TypeVar("AnyGraphIndex", bound="GraphIndex")


class GraphIndex(Index):
    """A graph index for approximate search, whose rows are fixed once it is built.

    Each row has `degree` edges to near rows. A search enters the graph by way of a few trees, and
    follows the edges of the nearest rows that it has met. The index takes about
    `4 * d + 4 * degree + 35` bytes a row.

    Use :meth:`build` to make an index from rows. The constructor makes an empty one, to load a
    state dict into. `len(index)` is the number of rows. An index is a `torch.nn.Module`, so
    `.to(device)` moves it, but casts such as `.half()` leave it unchanged.

    Args:
        dim: The number of columns of a row.
        metric: `"euclidean"`, `"sqeuclidean"`, `"cosine"` or `"inner_product"`.

    Attributes:
        dim: The number of columns of a row.
        metric: The name of the metric.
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
        """Builds an index of the rows of `x`.

        Args:
            x: The rows, `[n, d]`, which must be finite in float32. The index keeps its own copy.
            degree: The number of edges from each row.
            metric: `"euclidean"`, `"sqeuclidean"`, `"cosine"` or `"inner_product"`.
            seed: The random seed of the build.
            recall: The share of the true neighbours that a search aims to find, unless it is given
                a target of its own. It is above 0 and at most 1. Above 0.998, searches are exact.

        Returns:
            The new index, on the device of `x`.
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
        """Calls :meth:`search` with the same arguments, and returns its result."""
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
        """Finds approximately the k nearest rows of each query.

        By default the search goes as far as the target recall needs. Where the index would save no
        time, it searches exactly. The distances are differentiable in `query`, and in `corpus` if
        that is given.

        Args:
            query: The queries, `[..., n, d]`, on the index's device. A float64 query is searched in
                float32, and its neighbours are then measured and ordered in float64.
            k: The number of neighbours for each query.
            beam_width: The number of nearest rows met so far whose edges the search follows. It
                fixes the effort in place of `recall`, so no recall is promised, and a query's
                result does not depend on the rest of its batch. A width below k is raised to k, and
                one that covers all rows gives the result of :func:`~torch_knn.knn`. Under a mask or
                groups, a query still widens its beam until that holds k eligible rows, or measures
                all of them. To compare clusters that lie far apart, the beam must be wider than a
                cluster.
            corpus: The current rows, `[m, d]`, in the order of the build and on the index's device.
                The index then supplies only a shortlist, which is measured and ordered against
                these rows. Use it to pass gradients to the rows.
            corpus_mask: One bool for each row, `[m]`. Only rows whose entry is true can be found.
            shortlist: With `corpus`, the number of candidates to measure for each query. It is at
                least k, and by default `2 * k + 8`.
            query_group: One integer for each query, `[..., n]`. A query skips the rows of its own
                group, as in :func:`~torch_knn.knn`.
            corpus_group: One integer for each row, `[m]`. It must be given together with
                `query_group`.
            same_group: If true, a query searches only the rows of its own group, instead of
                skipping them.
            recall: The share of the true neighbours to aim for in this search. By default it is the
                index's own target. Above 0.998, the search is exact. It is not used if `beam_width`
                is given.

        Returns:
            A :class:`~torch_knn.Neighbors` tuple of distances and indices, both `[..., n, k]`. The
            indices are rows of the `x` that the index was built from. They are sorted by distance,
            and then by index.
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
        """Returns the number of stored rows."""
        return self._handles()[1].shape[0]

    def tensors(self) -> list[Tensor]:
        """Returns the list of tensors that make up the index, for calling its operators directly.

        The operators are `graph_index_empty`, `graph_index_build`, `graph_index_search` and
        `graph_index_restore` in `torch.ops.torch_knn`. They work like those described in
        :meth:`torch_knn.IVFIndex.tensors`, but take no `storage`.

        Returns:
            The tensors of the index as it is now.
        """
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
