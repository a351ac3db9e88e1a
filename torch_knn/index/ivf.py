"""The inverted-file index. It only holds tensors; the work is in the `ivf_*` operators."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm

from torch_knn._storage import ChosenRows, Stored
from torch_knn._tracing import is_scripting
from torch_knn.index._base import Index, python_only, scriptable
from torch_knn.neighbors import Neighbors

AnyIVFIndex = TypeVar("AnyIVFIndex", bound="IVFIndex")

# From csrc/ops/index/ivf/index.h: kSpanRows, and the place of a field of Header.
_SPAN_ROWS = 4
_PLANNED_SIZE = 103


def _is_one_pair(parts: object) -> bool:
    match parts:
        case [Tensor(), Tensor(ndim=1)]:
            return True
    return False


def _rows_and_ids(part: object) -> tuple[Tensor, Tensor | None]:
    match part:
        case Tensor() as rows:
            return rows, None
        case [Tensor() as rows]:
            return rows, None
        case [Tensor() as rows, Tensor() as ids]:
            return rows, ids
    raise TypeError(
        f"each part must be a tensor of rows, or a pair of rows and ids, got {type(part).__name__}"
    )


class IVFIndex(Index):
    """An inverted-file index for approximate search, which can be compressed and edited.

    k-means divides the rows into lists. A search reads only the lists whose centroids are near its
    query, and within those it is exact for the rows as they are stored. With `"float32"` storage, a
    search of every list therefore equals :func:`~torch_knn.knn`.

    Use :meth:`build` to make an index from rows. The constructor makes an empty one, to :meth:`add`
    rows to or to load a state dict into. `len(index)` is the number of rows. An index is a
    `torch.nn.Module`, so `.to(device)` moves it, but casts such as `.half()` leave it unchanged.

    An edit (:meth:`add`, :meth:`remove` or :meth:`rebuild`) happens whole or not at all, even if it
    runs out of memory or is interrupted. Other threads and streams may search meanwhile, and see
    the index as it was before or after the edit. Edits wait for one another, and synchronise with
    the host. They replace the index's tensors, so capture a CUDA graph again after an edit.

    Args:
        dim: The number of columns of a row.
        metric: `"euclidean"`, `"sqeuclidean"`, `"cosine"` or `"inner_product"`.
        storage: How the rows are stored, which is `"float32"`, `"float16"`, `"int8"`, `"rabitq"` or
            `"pq"` (product quantisation). All but the first compress the rows.
        recall: The share of the true neighbours that a search aims to find, unless it is given a
            target of its own. It is above 0 and at most 1. Above 0.998, searches are exact.

    Attributes:
        dim: The number of columns of a row.
        metric: The name of the metric.
        storage: The name of the storage.
    """

    __jit_unused_properties__ = ("centroids", "n_lists", "next_id", "spills")

    # In the operators' order: kParts in csrc/ops/index/ivf/index.h.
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

    def __init__(
        self, dim: int, metric: str = "euclidean", storage: str = "float32", recall: float = 0.95
    ) -> None:
        super().__init__(torch.ops.torch_knn.ivf_empty(dim, metric, storage, recall))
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
        recall: float = 0.95,
        bits: int | None = None,
        capacity: int | None = None,
        spill: bool | None = None,
    ) -> AnyIVFIndex:
        """Trains an index on the rows of `x`, and stores them in it.

        Args:
            x: The rows, `[n, d]`, which must be finite in float32. The index keeps its own copy.
            n_lists: The number of lists, from 1 to n. By default it is about the square root of n
                (or of `capacity`), and up to four times that if the rows spill.
            metric: `"euclidean"`, `"sqeuclidean"`, `"cosine"` or `"inner_product"`.
            storage: How the rows are stored, which is `"float32"`, `"float16"`, `"int8"`,
                `"rabitq"` or `"pq"`.
            ids: An integer for each row, `[n]`, which searches return as its index. Ids must be
                distinct and not negative. By default they are 0 to n - 1.
            pq_dim: For `"pq"` storage, the number of bytes in a row's code. It is from 1 to d, and
                by default d / 4, rounded up.
            seed: The random seed of the training.
            recall: The share of the true neighbours that a search aims to find, unless it is given
                a target of its own. Above 0.998, searches are exact.
            bits: For `"rabitq"` storage, the number of bits for each column. It is from 1 to 4, and
                by default 2.
            capacity: The number of rows that the index will hold, if `x` is only a random sample of
                them. The index then has lists for that many rows from the start, and the first
                :meth:`add` makes room for all of them. It is from n to 1.5 billion. It is a plan
                and not a limit, so you may add more rows or fewer.
            spill: For `"float32"` storage, whether each row also belongs to a second list. That
                makes searches quicker if the data has weak clusters. It costs 16 bytes a row, a
                build that tries it takes about eight times as long, and each edit then visits every
                row. By default, a large index spills if it expects quicker searches, but only if it
                is trained on a GPU, not on a sample, and without a given `n_lists`.

        Returns:
            The new index, on the device of `x`.
        """
        tensors = torch.ops.torch_knn.ivf_build(
            x, n_lists, metric, storage, ids, pq_dim, seed, recall, bits, capacity, spill
        )
        index = cls(x.shape[1], metric, storage)
        index._hold(tensors)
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
        recall: float | None = None,
    ) -> Neighbors:
        """Calls :meth:`search` with the same arguments, and returns its result."""
        return self.search(
            query,
            k,
            n_probe,
            corpus,
            corpus_mask,
            query_group,
            corpus_group,
            same_group,
            shortlist,
            recall,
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
        recall: float | None = None,
    ) -> Neighbors:
        """Finds approximately the k nearest rows of each query.

        By default the search reads as many lists as the target recall needs. Where the index would
        save no time, it searches exactly. The distances are differentiable in `query`, and in
        `corpus` if that is given.

        Args:
            query: The queries, `[..., n, d]`, on the index's device. A float64 query is searched in
                float32, and its neighbours are then measured and ordered in float64.
            k: The number of neighbours for each query.
            n_probe: The number of lists to read for each query. It fixes the effort in place of
                `recall`, so no recall is promised, and a query's result does not depend on the rest
                of its batch. If those lists hold fewer than k eligible rows, the remaining columns
                are padding.
            corpus: The current, uncompressed rows, `[m, d]`, with the row of id i at position i.
                The index then supplies only a shortlist, which is measured and ordered against
                these rows. Use it to get true distances from a compressed index, or to pass
                gradients to the rows. It may stay in host memory when the index is on a GPU, which
                makes the search much slower.
            corpus_mask: One bool for each id, `[m]`, on the index's device. Only rows whose entry
                is true can be found.
            query_group: One integer for each query, `[..., n]`. A query skips the rows of its own
                group, as in :func:`~torch_knn.knn`.
            corpus_group: One integer for each id, `[m]`. It must be given together with
                `query_group`.
            same_group: If true, a query searches only the rows of its own group, instead of
                skipping them.
            shortlist: With `corpus`, the number of candidates to measure for each query, which is
                at least k. If you give it, nothing checks that it is enough, and `recall` only
                decides how many lists are read. Without it, a query for which the default seems too
                short is searched exactly. The default depends on the storage.

                - For `"float32"`, `"float16"` and `"int8"`, it is `2 * k + 8`.
                - For `"pq"`, it is `4 * k + 24`.
                - For `"rabitq"`, it is `2 * k + 8` if `d * 4**bits` is at least 8,192, `4 * k + 24`
                  if that is at least 2,048, and otherwise `8 * k + 48`.
            recall: The share of the true neighbours to aim for in this search. By default it is the
                index's own target. Above 0.998, the search is exact. It is not used if `n_probe` is
                given.

        Returns:
            A :class:`~torch_knn.Neighbors` tuple of distances and ids, both `[..., n, k]`. They are
            sorted by distance, and then by id.

        Raises:
            RuntimeError: If `corpus`, `corpus_mask` or `corpus_group` is too short to reach the
                largest id in the index.
        """
        distances, ids = torch.ops.torch_knn.ivf_search(
            self._handles(),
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
            recall,
        )
        return Neighbors(distances, ids)

    @scriptable
    def add(self, x: Tensor, ids: Tensor | None = None) -> Tensor:
        """Stores new rows, or replaces the rows of ids that are already present.

        The index trains its lists anew when its rows have doubled or drifted, so :attr:`n_lists`
        and :attr:`centroids` change over time. Under `"int8"`, `"rabitq"` and `"pq"`, that would
        compress the stored rows a second time. Such an index adds lists instead, and compresses
        again only the rows that move to a new list. It still trains anew if one call brings seven
        times the stored rows, or if it was trained on fewer than 4,096 rows. An index that young
        also keeps the added rows uncompressed, so that they lose nothing by it.

        Args:
            x: The rows, `[n, d]`, which must be finite in float32. They may be on the host or on
                the index's device.
            ids: An integer for each row, `[n]`, which may also be on the host. Ids must be distinct
                and not negative. By default they count up from :attr:`next_id`.

        Returns:
            The ids of the rows, `[n]`.
        """
        if not is_scripting():
            return self._edit(torch.ops.torch_knn.ivf_add, x, ids)  # type: ignore[no-any-return]
        added, nothing = torch.ops.torch_knn.ivf_add(
            self._handles(), self.metric, self.storage, x, ids
        )
        self._mark_edit(nothing)
        result: Tensor = added
        return result

    def add_parts(
        self, parts: Iterable[Tensor | tuple[Tensor, Tensor]], verbose: bool = True
    ) -> int:
        """Adds rows that come in parts, by calling :meth:`add` for each part.

        Each part is one edit, so if a part fails, the earlier ones stay in the index. This method
        is not available in TorchScript or C++.

        Args:
            parts: An iterable that is read once. Each part is a tensor of rows `[n_i, d]`, or a
                pair of such rows and their ids `[n_i]`, on the host or on the index's device. The
                second tensor of a pair is always taken as ids, so do not pass labels there.
            verbose: If true, shows a progress bar. Its total is the `capacity` that was given to
                :meth:`build`.

        Returns:
            The number of rows in all parts together.
        """
        if isinstance(parts, Tensor) or _is_one_pair(parts):
            raise TypeError(
                "parts must be an iterable of tensors, such as x.split(n), got one part. Use add."
            )
        header = torch.ops.torch_knn._index_header(self._value())
        planned = int(header[_PLANNED_SIZE]) if len(header) > _PLANNED_SIZE else 0
        added = 0
        with tqdm(
            desc="rows",
            initial=len(self),
            total=planned or None,
            unit_scale=True,
            disable=not verbose,
        ) as bar:
            for part in parts:
                try:
                    count = len(self.add(*_rows_and_ids(part)))
                except RuntimeError as error:
                    raise type(error)(f"in the part after {added} rows: {error}") from None
                added += count
                bar.update(count)
                # Or it would still be held while the next one is made.
                del part
        return added

    @scriptable
    def remove(self, ids: Tensor) -> int:
        """Removes the rows that have the given ids.

        Args:
            ids: An integer tensor of any shape. Ids that are not in the index, repeats and padding
                (-1) are ignored.

        Returns:
            The number of rows that were removed.
        """
        if not is_scripting():
            return int(self._edit(torch.ops.torch_knn.ivf_remove, ids))
        removed, nothing = torch.ops.torch_knn.ivf_remove(
            self._handles(), self.metric, self.storage, ids
        )
        self._mark_edit(nothing)
        return int(removed)

    @scriptable
    def rebuild(self, x: Tensor | None = None, ids: Tensor | None = None) -> None:
        """Trains the index anew, on new rows or on those that it stores.

        The index keeps the settings of :meth:`build`, except `capacity`. It gets at most one list
        for each row.

        Args:
            x: Rows `[n, d]` on the index's device, which replace all stored rows. Without `x`, the
                index trains on its stored rows, which keep their ids. Compressed rows are then
                compressed a second time, and lose a little more accuracy.
            ids: The ids of the rows of `x`, `[n]`. By default they are 0 to n - 1. If you ever gave
                this index ids of your own, you must give `ids` with `x`.
        """
        if not is_scripting():
            self._rebuild(x, ids)
        else:
            self._mark_edit(
                torch.ops.torch_knn.ivf_rebuild_(self._handles(), self.metric, self.storage, x, ids)
            )

    @scriptable
    def reconstruct(self, ids: Tensor) -> Tensor:
        """Returns stored rows as searches see them, that is, after any compression.

        Args:
            ids: An integer tensor of any shape `[...]`, such as the indices from a search.

        Returns:
            The rows, `[..., dim]` in float32. Padding (-1) gives a row of zeros.

        Raises:
            RuntimeError: If an id other than -1 is not in the index.
        """
        rows: Tensor = torch.ops.torch_knn.ivf_reconstruct(
            self._handles(), self.metric, self.storage, ids
        )
        return rows

    @scriptable
    def ids(self) -> Tensor:
        """Returns the ids of all stored rows in ascending order, as a tensor `[len(index)]`."""
        ids: Tensor = torch.ops.torch_knn.ivf_ids(self._handles(), self.metric, self.storage)
        return ids

    @scriptable
    def contains(self, ids: Tensor) -> Tensor:
        """Tells which of the given ids are in the index.

        Args:
            ids: An integer tensor of any shape.

        Returns:
            A bool tensor of the same shape. It is false for padding (-1).
        """
        is_present: Tensor = torch.ops.torch_knn.ivf_contains(
            self._handles(), self.metric, self.storage, ids
        )
        return is_present

    @scriptable
    def __len__(self) -> int:
        """Returns the number of stored rows."""
        return int(torch.ops.torch_knn._index_header(self._handles())[3])

    @property
    def next_id(self) -> int:
        """The id that :meth:`add` gives next, which is one more than the largest ever stored."""
        return int(torch.ops.torch_knn._index_header(self._handles())[5])

    @property
    def n_lists(self) -> int:
        """The current number of lists, which may change as rows are added."""
        return self._value()[1].shape[0]

    @property
    def spills(self) -> bool:
        """Whether each row also belongs to a second list. See `spill` in :meth:`build`."""
        return len(self._value()[3]) > _SPAN_ROWS

    @property
    def centroids(self) -> Tensor:
        """A copy of the current centroids of the lists, `[n_lists, dim]`."""
        centroids: Tensor = torch.ops.torch_knn.ivf_centroids(
            self._value(), self.metric, self.storage
        )
        return centroids

    def tensors(self) -> list[Tensor]:
        """Returns the list of tensors that make up the index, for calling its operators directly.

        The class only holds this list, and its methods call these operators in
        `torch.ops.torch_knn`. Those that read a list take it first, followed by `metric`, `storage`
        and the arguments of the method.

        - `ivf_empty` and `ivf_build` return a new list, from the arguments of the constructor and
          of :meth:`build`.
        - `ivf_search`, `ivf_reconstruct`, `ivf_ids`, `ivf_contains` and `ivf_centroids` do what the
          members of the same names do.
        - `ivf_add` and `ivf_remove` edit the given tensors, and return the method's result and an
          empty list. With `in_place=False` they may instead leave the given tensors unchanged. The
          list that they return is then not empty, and holds the edited index.
        - `ivf_rebuild_` trains the given tensors anew, and `ivf_rebuild` returns a retrained index
          as a new list.
        - `ivf_compact` returns a new list without spare slots. With `copy_codes=False`, it holds
          each row's old slot in place of that row's codes.
        - `ivf_restore` checks a list, and returns a copy of it.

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
            self.centroid_bits,
            self.codebook_bits,
            self.lists,
            self.slot_ids,
            self.codes,
            self.factor_bits,
            self.id_table,
        ]

    def _mark_edit(self, nothing: list[Tensor]) -> None:
        """TorchScript overlooks a change to the tensors in a list, but not this assignment.

        It never runs. Without it, the edit could be dropped, or an earlier search used again.
        """
        if len(nothing) > 0:
            self.header = nothing[0]

    def _edit(self, edit: Callable[..., Any], *arguments: Tensor | None) -> Any:  # noqa: ANN401
        with self._state.lock:
            tensors = self._start_edit()
            # A compiled search may have these tensors for its backward, so their rows must stay.
            result, edited = edit(tensors, self.metric, self.storage, *arguments, in_place=False)
            self._state.value = edited or tensors
        return result

    def _rebuild(self, x: Tensor | None, ids: Tensor | None) -> None:
        with self._state.lock:
            tensors = self._start_edit()
            self._state.value = torch.ops.torch_knn.ivf_rebuild(
                tensors, self.metric, self.storage, x, ids
            )

    def _settings(self) -> dict[str, Any]:
        return {"dim": self.dim, "metric": self.metric, "storage": self.storage}

    def _compacted(self) -> dict[str, Stored]:
        whole = dict(zip(self._PARTS, self._snapshot(), strict=True))
        tensors = torch.ops.torch_knn.ivf_compact(
            [*whole.values()], self.metric, self.storage, False
        )
        parts = dict(zip(self._PARTS, tensors, strict=True))
        return parts | {"codes": ChosenRows(whole["codes"], parts["codes"][:, 0])}

    @python_only
    def _restored(self, tensors: list[Tensor]) -> list[Tensor]:
        return list(torch.ops.torch_knn.ivf_restore(tensors, self.metric, self.storage, self.dim))
