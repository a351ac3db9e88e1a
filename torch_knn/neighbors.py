"""Typed, scriptable wrappers of the exact operators."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_knn._tracing import register_result


class Neighbors(NamedTuple):
    """The result of a search: each query's neighbours, and their distances.

    A query that has fewer than k neighbours gets *padding* in the remaining columns, which is an
    index of -1 and a distance of +inf (-inf with `largest=True`). A query that holds NaN or
    infinity gets indices of -1 and distances of NaN.

    Attributes:
        distances: The distance from each query to each of its neighbours, `[..., n, k]`. The
            nearest comes first, unless the search was for the largest distances.
        indices: The corpus row of each neighbour, `[..., n, k]` in int64.
    """

    distances: Tensor
    indices: Tensor


register_result(Neighbors, "Neighbors")


def knn(
    query: Tensor,
    corpus: Tensor,
    k: int,
    metric: str = "euclidean",
    p: float = 2.0,
    query_ptr: Tensor | None = None,
    corpus_ptr: Tensor | None = None,
    query_mask: Tensor | None = None,
    corpus_mask: Tensor | None = None,
    query_group: Tensor | None = None,
    corpus_group: Tensor | None = None,
    same_group: bool = False,
    largest: bool = False,
) -> Neighbors:
    """Finds the k nearest corpus rows of each query, exactly.

    Neighbours are sorted by distance, and ties go to the lower index. The distances are
    differentiable in both `query` and `corpus`, with the choice of neighbours held fixed.

    Offsets and groups are int64 or int32 tensors, on the device of the data. Masks and groups may
    leave out batch dimensions of their input, or have size 1 there.

    Args:
        query: The rows whose neighbours are wanted, `[..., n, d]`. It may be a sparse tensor
            `[n, d]` if `corpus` is sparse too.
        corpus: The rows to search, `[..., m, d]`. Its batch dimensions broadcast with those of
            `query` without a copy, and each batch item is searched on its own.
        k: The number of neighbours for each query, from 0. If fewer rows are eligible, the
            remaining columns are padding, with index -1 and distance +inf.
        metric: The name of the distance. It is `"euclidean"` (or `"l2"`), `"sqeuclidean"`,
            `"manhattan"` (or `"l1"`, `"cityblock"`), `"chebyshev"`, `"minkowski"`, `"cosine"`,
            `"correlation"` or `"inner_product"`, which is negated so that smaller is always nearer.
            Bool rows take `"hamming"` or `"jaccard"`, and sparse rows also take `"hellinger"`.
        p: The exponent of the `"minkowski"` metric, which is at least 1 and may be infinite.
        query_ptr: Offsets `[B + 1]` that cut a 2-D `query` into a ragged batch of B items. Item b
            has the rows from `query_ptr[b]` up to `query_ptr[b + 1]`. Items may be empty, and a
            query that is in no item gets padding. It must be given together with `corpus_ptr`.
        corpus_ptr: Offsets `[B + 1]` that cut a 2-D `corpus` in the same way. Each query is
            searched only in the corpus rows of its own item.
        query_mask: One bool for each query, `[..., n]`. A query whose entry is false gets padding,
            whatever values it holds.
        corpus_mask: One bool for each corpus row, `[..., m]`. A row whose entry is false is never a
            neighbour, and may hold any values.
        query_group: One integer for each query, `[..., n]`, such as a class label. A query skips
            the corpus rows of its own group. A negative group matches no group, not even itself. It
            must be given together with `corpus_group`.
        corpus_group: One integer for each corpus row, `[..., m]`.
        same_group: If true, a query searches only the rows of its own group, instead of skipping
            them.
        largest: If true, finds the k farthest rows, farthest first. Padding then has a distance of
            -inf.

    Returns:
        A :class:`~torch_knn.Neighbors` tuple of distances and indices, both `[..., n, k]`. The
        distances are float64 if either input is, and otherwise float32. Indices count within a
        batch item, except in a ragged batch, where they are rows of the whole corpus. A query that
        holds NaN or infinity, and is not masked, gets NaN distances.
    """
    distances, indices = torch.ops.torch_knn.knn(
        query,
        corpus,
        k,
        metric,
        p,
        query_ptr,
        corpus_ptr,
        query_mask,
        corpus_mask,
        query_group,
        corpus_group,
        same_group,
        largest,
    )
    return Neighbors(distances, indices)


def knn_graph(
    x: Tensor,
    k: int,
    metric: str = "euclidean",
    p: float = 2.0,
    ptr: Tensor | None = None,
    mask: Tensor | None = None,
    group: Tensor | None = None,
    same_group: bool = False,
    include_self: bool = False,
    method: str = "exact",
    seed: int = 0,
) -> Neighbors:
    """Finds the k nearest other rows of each row of `x`.

    This is :func:`~torch_knn.knn` with `x` as both the query and the corpus, except that a row is
    not its own neighbour. Duplicates of a row remain its neighbours. The distances are
    differentiable in `x`.

    Args:
        x: The rows, `[..., n, d]`, or a sparse tensor `[n, d]`.
        k: The number of neighbours for each row.
        metric: The name of the distance, as in :func:`~torch_knn.knn`.
        p: The exponent of the `"minkowski"` metric.
        ptr: Offsets `[B + 1]` that cut a 2-D `x` into a ragged batch, like `query_ptr` in
            :func:`~torch_knn.knn`.
        mask: One bool for each row, `[..., n]`. A row whose entry is false has no neighbours, and
            is not the neighbour of any row.
        group: One integer for each row, `[..., n]`. A row skips the rows of its own group. A
            negative group matches no group.
        same_group: If true, a row searches only its own group, instead of skipping it.
        include_self: If true, a row may be its own neighbour. It does not always come first,
            because a duplicate with a lower index precedes it.
        method: How the neighbours are found.

            - `"exact"` finds the true neighbours.
            - `"auto"` uses the method that it estimates to be quickest, among those that reach a
              recall of 0.98 on a sample. It searches exactly if the data has no structure, or if
              the metric has no approximate method.
            - `"ivf"` builds an :class:`~torch_knn.IVFIndex`, and searches it for its own rows with
              a fixed number of probes.
            - `"nndescent"` runs :func:`~torch_knn.nn_descent` with its defaults. It does not take
              `group`.

            The approximate methods need the metric `"euclidean"`, `"sqeuclidean"`, `"cosine"` or
            `"correlation"`, under which the rows that take part must be finite. They may miss
            neighbours, and only `"auto"` promises a recall. They still give each row k neighbours
            if it has that many, with true distances. They choose the neighbours in float32, after
            centring the rows, and only `"auto"` checks that choice against float64 rows. They
            process batch items one at a time.
        seed: The seed of the approximate methods. `"exact"` draws no random numbers.

    Returns:
        A :class:`~torch_knn.Neighbors` tuple of distances and indices, both `[..., n, k]`.
    """
    distances, indices = torch.ops.torch_knn.knn_graph(
        x, k, metric, p, ptr, mask, group, same_group, include_self, method, seed
    )
    return Neighbors(distances, indices)


def radius(
    query: Tensor,
    corpus: Tensor,
    r: float,
    k: int,
    metric: str = "euclidean",
    p: float = 2.0,
    query_ptr: Tensor | None = None,
    corpus_ptr: Tensor | None = None,
    query_mask: Tensor | None = None,
    corpus_mask: Tensor | None = None,
) -> Neighbors:
    """Finds up to k nearest corpus rows within a distance `r` of each query.

    The result has a fixed shape, so on a GPU the call does not wait for the device. To find all
    rows within `r`, however many there are, use :func:`~torch_knn.range_search`.

    Args:
        query: The rows whose neighbours are wanted, `[..., n, d]`.
        corpus: The rows to search, `[..., m, d]`. Both inputs may be sparse, as in
            :func:`~torch_knn.knn`.
        r: The greatest distance of a neighbour, in the metric's own units. A row at exactly `r` is
            included. `r` is rounded to the dtype of the distances.
        k: The greatest number of neighbours for each query. If more rows lie within `r`, the
            nearest k are kept.
        metric: The name of the distance, as in :func:`~torch_knn.knn`.
        p: The exponent of the `"minkowski"` metric.
        query_ptr: The offsets of a ragged batch of queries, as in :func:`~torch_knn.knn`.
        corpus_ptr: The offsets of the same batch in the corpus.
        query_mask: Which queries take part, as in :func:`~torch_knn.knn`.
        corpus_mask: Which corpus rows take part.

    Returns:
        A :class:`~torch_knn.Neighbors` tuple of differentiable distances and indices, both
        `[..., n, k]`. A query with fewer than k rows within `r` gets padding.
    """
    distances, indices = torch.ops.torch_knn.radius(
        query, corpus, r, k, metric, p, query_ptr, corpus_ptr, query_mask, corpus_mask
    )
    return Neighbors(distances, indices)


def radius_graph(
    x: Tensor,
    r: float,
    k: int,
    metric: str = "euclidean",
    p: float = 2.0,
    ptr: Tensor | None = None,
    mask: Tensor | None = None,
    include_self: bool = False,
) -> Neighbors:
    """Finds up to k nearest other rows within a distance `r` of each row of `x`.

    Args:
        x: The rows, `[..., n, d]`, or a sparse tensor `[n, d]`.
        r: The greatest distance of a neighbour, as in :func:`~torch_knn.radius`.
        k: The greatest number of neighbours for each row. If more rows lie within `r`, the nearest
            k are kept.
        metric: The name of the distance, as in :func:`~torch_knn.knn`.
        p: The exponent of the `"minkowski"` metric.
        ptr: The offsets of a ragged batch, as in :func:`~torch_knn.knn_graph`.
        mask: Which rows take part, as in :func:`~torch_knn.knn_graph`.
        include_self: If true, a row may be its own neighbour.

    Returns:
        A :class:`~torch_knn.Neighbors` tuple of differentiable distances and indices, both
        `[..., n, k]`. A row with fewer than k others within `r` gets padding.
    """
    distances, indices = torch.ops.torch_knn.radius_graph(
        x, r, k, metric, p, ptr, mask, include_self
    )
    return Neighbors(distances, indices)


def pairwise_distance(
    x: Tensor, y: Tensor | None = None, metric: str = "euclidean", p: float = 2.0
) -> Tensor:
    """Computes the distance between every row of `x` and every row of `y`.

    The values may differ slightly from those of a search, so they may put nearly equal distances in
    another order.

    Args:
        x: The first set of rows, `[..., n, d]`.
        y: The second set of rows, `[..., m, d]`. Its batch dimensions broadcast with those of `x`.
            By default it is `x` itself.
        metric: The name of the distance, as in :func:`~torch_knn.knn`.
        p: The exponent of the `"minkowski"` metric.

    Returns:
        The matrix of distances, `[..., n, m]`, which is differentiable in `x` and `y`.
    """
    distances: Tensor = torch.ops.torch_knn.pairwise_distance(x, y, metric, p)
    return distances


def select_k(
    values: Tensor,
    k: int,
    largest: bool = False,
    exclude_diagonal: bool = False,
    lengths: Tensor | None = None,
) -> Neighbors:
    """Selects the k smallest values in each row of a matrix, such as one of distances.

    The values are sorted, and ties go to the lower column. NaN is skipped. The selected values are
    differentiable, and the backward pass keeps only their indices.

    Args:
        values: The values, `[..., m]`, in a floating-point dtype, uint8 or int8.
        k: The number of values to select from each row.
        largest: If true, selects the k largest values, largest first.
        exclude_diagonal: If true, skips the entries (i, i) of the last two dimensions.
        lengths: One integer for each row, `[...]`. Only that many of the row's first columns take
            part. By default all columns do.

    Returns:
        A :class:`~torch_knn.Neighbors` tuple of the selected values and their columns, both
        `[..., k]`. The values keep their dtype. A row with fewer than k eligible values gets
        padding, whose index is -1 and whose value is infinite, or for integers the extreme of the
        dtype.
    """
    chosen, indices = torch.ops.torch_knn.select_k(values, k, largest, exclude_diagonal, lengths)
    return Neighbors(chosen, indices)


def merge_neighbors(
    distances: list[Tensor], indices: list[Tensor], k: int, largest: bool = False
) -> Neighbors:
    """Merges the results of searching disjoint parts of a corpus into one result.

    Args:
        distances: The distances from each search, each `[..., n, k_i]`. The number of columns may
            differ between the searches.
        indices: The indices from each search, in the same shapes. They must count rows of the whole
            corpus, so add each part's first row to its indices, and leave padding at -1.
        k: The number of neighbours to keep for each query.
        largest: If true, keeps the farthest neighbours, farthest first.

    Returns:
        A :class:`~torch_knn.Neighbors` tuple of distances and indices, both `[..., n, k]`, in the
        order that one search of the whole corpus would give.
    """
    chosen, rows = torch.ops.torch_knn.merge_neighbors(distances, indices, k, largest)
    return Neighbors(chosen, rows)


def neighbor_distance(
    query: Tensor, corpus: Tensor, indices: Tensor, metric: str = "euclidean", p: float = 2.0
) -> Tensor:
    """Computes the distance from each query to given rows of the corpus.

    A pair's distance is bit for bit the one that a search returns for it.

    Args:
        query: The queries, `[..., n, d]`.
        corpus: The corpus, `[..., m, d]`. Both inputs may be sparse, as in :func:`~torch_knn.knn`.
        indices: The corpus rows to measure for each query, `[..., n, k]`. An index of -1 is
            padding.
        metric: The name of the distance, as in :func:`~torch_knn.knn`.
        p: The exponent of the `"minkowski"` metric.

    Returns:
        The distances, `[..., n, k]`, which are differentiable in `query` and `corpus`. Padding gets
        +inf. A query that holds NaN or infinity gets NaN, at padding too.
    """
    distances: Tensor = torch.ops.torch_knn.neighbor_distance(query, corpus, indices, metric, p)
    return distances


def neighbor_weights(distances: Tensor, temperature: Tensor) -> Tensor:
    """Turns each query's distances into weights that sum to 1.

    The weights are `softmax(-distances / temperature)` over the last dimension. They are
    differentiable in both arguments.

    Args:
        distances: The distances from a search, `[..., n, k]`.
        temperature: A non-zero tensor that broadcasts to `distances`. A small temperature puts most
            of the weight on the nearest neighbours, and a negative one favours far neighbours.

    Returns:
        The weights, `[..., n, k]`. Padding gets 0, so a row of nothing but padding is all 0. A NaN
        distance is not padding, and makes its whole row of weights NaN.
    """
    weights: Tensor = torch.ops.torch_knn.neighbor_weights(distances, temperature)
    return weights


def gather_neighbors(values: Tensor, indices: Tensor, fill_value: bool | int | float = 0) -> Tensor:
    """Looks up the values, such as labels or features, of each query's neighbours.

    If you would go on to sum or pool the result over the neighbours,
    :func:`~torch_knn.aggregate_neighbors` does both steps in far less memory.

    Args:
        values: The values of the corpus rows, `[..., m, c]` or `[m]`, in any dtype. For one value a
            row in a batch, pass `values[..., None]`.
        indices: The indices from a search, `[..., n, k]`.
        fill_value: The value that padding (an index of -1) gets. If `values` has an integer dtype,
            that dtype must be able to hold it.

    Returns:
        The neighbours' values, `[..., n, k, c]`, or `[..., n, k]` for values `[m]`. They keep their
        dtype, and are differentiable in `values`.
    """
    # TorchScript must know which kind of number it passes on.
    if isinstance(fill_value, bool):
        gathered: Tensor = torch.ops.torch_knn.gather_neighbors(values, indices, int(fill_value))
    elif isinstance(fill_value, float):
        gathered = torch.ops.torch_knn.gather_neighbors(values, indices, fill_value)
    else:
        gathered = torch.ops.torch_knn.gather_neighbors(values, indices, fill_value)
    return gathered
