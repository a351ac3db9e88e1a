"""The inverted-file index. It only holds tensors; the work is in the `ivf_*` operators."""

import operator
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_knn._storage import ChosenRows, Stored
from torch_knn.index._base import Index, is_scripting, scriptable
from torch_knn.neighbors import Neighbors

AnyIVFIndex = TypeVar("AnyIVFIndex", bound="IVFIndex")


class IVFIndex(Index):
    """Rows in lists around k-means centroids. A search reads only the lists nearest to its query.

    `IVFIndex.build` makes one from rows. The constructor makes an empty one, to load into.

    Args:
        dim: The rows' width.
        metric: `euclidean`, `sqeuclidean`, `cosine` or `inner_product`.
        storage: `float32`, `float16`, or `pq` for product quantisation.
    """

    __jit_unused_properties__ = ("centroids", "n_lists", "next_id")

    # In the operators' order: kParts in csrc/ops/ivf/index.h.
    _PARTS = (
        "header",
        "centroid_bits",
        "codebook_bits",
        "lists",
        "slot_ids",
        "codes",
        "factor_bits",
        "id_table",
    )

    header: Tensor
    centroid_bits: Tensor
    codebook_bits: Tensor
    lists: Tensor
    slot_ids: Tensor
    codes: Tensor
    factor_bits: Tensor
    id_table: Tensor

    def __init__(self, dim: int, metric: str = "euclidean", storage: str = "float32") -> None:
        super().__init__(torch.ops.torch_knn.ivf_empty(dim, metric, storage))
        self.dim = operator.index(dim)
        self.metric = metric
        self.storage = storage

    @classmethod
    def build(
        cls: type[AnyIVFIndex],
        x: Tensor,
        n_lists: int | None = None,
        metric: str = "euclidean",
        storage: str = "float32",
        ids: Tensor | None = None,
        pq_dim: int | None = None,
        seed: int = 0,
    ) -> AnyIVFIndex:
        """Trains on the finite rows of `x` `[n, d]`, and stores a copy of them, on their device.

        Args:
            n_lists: At most n. By default about its square root.
            ids: Distinct and not negative, one a row. By default 0 to n - 1.
            pq_dim: Under `pq`, the bytes of a row's code: from 1 to d, by default d / 4.
        """
        tensors = torch.ops.torch_knn.ivf_build(x, n_lists, metric, storage, ids, pq_dim, seed)
        index = cls(x.shape[1], metric, storage)
        index._adopt(tensors)
        return index

    def forward(
        self,
        query: Tensor,
        k: int,
        n_probe: int | None = None,
        corpus: Tensor | None = None,
        corpus_mask: Tensor | None = None,
        query_group: Tensor | None = None,
        corpus_group: Tensor | None = None,
        same_group: bool = False,
        shortlist: int | None = None,
    ) -> Neighbors:
        return self.search(
            query, k, n_probe, corpus, corpus_mask, query_group, corpus_group, same_group, shortlist
        )

    @scriptable
    def search(
        self,
        query: Tensor,
        k: int,
        n_probe: int | None = None,
        corpus: Tensor | None = None,
        corpus_mask: Tensor | None = None,
        query_group: Tensor | None = None,
        corpus_group: Tensor | None = None,
        same_group: bool = False,
        shortlist: int | None = None,
    ) -> Neighbors:
        """The k nearest rows within the probed lists, by (distance, id), with their ids as indices.

        Args:
            query: `[..., n, d]`. Distances are differentiable in it.
            n_probe: How many lists to read. More find more, and all find everything.
            corpus: The rows as they are now, with id i in row i. A shortlist is measured and
                ordered against them, and gradients reach them too.
            corpus_mask: One bool for each id; only true ones take part.
            query_group: With `corpus_group`, which has one integer for each id, as for `knn`.
            same_group: Keep only the pairs in the same group, instead of skipping those.
            shortlist: With `corpus`, its length. By default 2 k + 8, or under `pq` 4 k + 24.
        """
        distances, ids = torch.ops.torch_knn.ivf_search(
            self.tensors(),
            self.metric,
            self.storage,
            query,
            k,
            n_probe,
            corpus,
            corpus_mask,
            query_group,
            corpus_group,
            same_group,
            shortlist,
        )
        return Neighbors(distances, ids)

    @scriptable
    def add(self, x: Tensor, ids: Tensor | None = None) -> Tensor:
        """Stores the rows of `x`, and returns their ids. A present id has its row replaced.

        By default, ids count on from the largest that the index has ever had.
        """
        added, replacement = torch.ops.torch_knn.ivf_add(
            self.tensors(), self.metric, self.storage, x, ids
        )
        self._adopt(replacement)
        result: Tensor = added
        return result

    @scriptable
    def remove(self, ids: Tensor) -> int:
        """Returns how many rows went. Absent ids, repeats and padding are passed over."""
        removed, replacement = torch.ops.torch_knn.ivf_remove(
            self.tensors(), self.metric, self.storage, ids
        )
        self._adopt(replacement)
        return int(removed)

    @scriptable
    def rebuild(self, x: Tensor | None = None, ids: Tensor | None = None) -> None:
        """Trains anew, with the settings of `build`.

        The rows of `x` replace all others. Without it, the stored rows stay, with their ids.
        """
        self._adopt(
            torch.ops.torch_knn.ivf_rebuild(self.tensors(), self.metric, self.storage, x, ids)
        )

    @scriptable
    def reconstruct(self, ids: Tensor) -> Tensor:
        """The float32 rows of these ids, as searches see them. Padding gives zeros."""
        rows: Tensor = torch.ops.torch_knn.ivf_reconstruct(
            self.tensors(), self.metric, self.storage, ids
        )
        return rows

    @scriptable
    def ids(self) -> Tensor:
        """Those of all the rows, ascending."""
        ids: Tensor = torch.ops.torch_knn.ivf_ids(self.tensors(), self.metric, self.storage)
        return ids

    @scriptable
    def contains(self, ids: Tensor) -> Tensor:
        """Whether each of `ids` has a row. Padding has none."""
        is_present: Tensor = torch.ops.torch_knn.ivf_contains(
            self.tensors(), self.metric, self.storage, ids
        )
        return is_present

    @scriptable
    def __len__(self) -> int:
        return int(self.header[3])

    @property
    def next_id(self) -> int:
        """One more than the largest id ever given, which is where `add` counts on from."""
        return int(self.header[5])

    @property
    def n_lists(self) -> int:
        return self.centroid_bits.shape[0]

    @property
    def centroids(self) -> Tensor:
        """A copy, `[n_lists, dim]`."""
        return self.centroid_bits.view(torch.float32).clone()

    def tensors(self) -> list[Tensor]:
        """The index as the `ivf_*` operators take it."""
        if not is_scripting():
            return self._eager_tensors()
        return [
            self.header,
            self.centroid_bits,
            self.codebook_bits,
            self.lists,
            self.slot_ids,
            self.codes,
            self.factor_bits,
            self.id_table,
        ]

    def _adopt(self, tensors: list[Tensor]) -> None:
        """An edit that was made in place returns no tensors."""
        if len(tensors) > 0:
            self.header = tensors[0]
            self.centroid_bits = tensors[1]
            self.codebook_bits = tensors[2]
            self.lists = tensors[3]
            self.slot_ids = tensors[4]
            self.codes = tensors[5]
            self.factor_bits = tensors[6]
            self.id_table = tensors[7]

    def _settings(self) -> dict[str, Any]:
        return {"dim": self.dim, "metric": self.metric, "storage": self.storage}

    def _compacted(self) -> dict[str, Stored]:
        tensors = torch.ops.torch_knn.ivf_compact(self.tensors(), self.metric, self.storage, False)
        parts = dict(zip(self._PARTS, tensors, strict=True))
        return parts | {"codes": ChosenRows(self.codes, parts["codes"][:, 0])}

    def _restored(self, tensors: list[Tensor]) -> list[Tensor]:
        return list(torch.ops.torch_knn.ivf_restore(tensors, self.metric, self.storage, self.dim))
