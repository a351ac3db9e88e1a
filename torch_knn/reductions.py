"""Typed, scriptable wrappers of the operators that reduce over neighbours or over all rows."""

import torch
from torch import Tensor


def aggregate_neighbors(
    values: Tensor, indices: Tensor, weights: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    """Sums, averages or pools the values of each query's neighbours.

    It gives the result of :func:`~torch_knn.gather_neighbors` followed by a reduction, but never
    makes the `[..., n, k, c]` tensor. With wide values it is therefore much quicker, and takes far
    less memory. The batch dimensions of all three tensors broadcast.

    Args:
        values: The floating-point values of the corpus rows, `[..., m, c]` or `[m]`. For one value
            a row in a batch, pass `values[..., None]`. A NaN value is passed on to the result.
        indices: The indices from a search, `[..., n, k]`. Padding (an index of -1) takes no part.
        weights: A floating-point factor for each neighbour's values, `[..., n, k]`. By default all
            are 1.
        reduce: How the weighted values are combined, which is `"sum"`, `"mean"`, `"max"` or
            `"min"`. The mean divides by the number of neighbours, not by the sum of their weights.
            Among equal maxima or minima, the first neighbour gets the gradient.

    Returns:
        A tensor `[..., n, c]`, or `[..., n]` for values `[m]`, which is differentiable in `values`
        and `weights`. It has the dtype of `values`, and is summed in float32, or in float64 for
        float64 values.

        A query with nothing but padding gets 0, or NaN if one of its weights is NaN. So a query
        that held NaN in the search gets NaN with :func:`~torch_knn.neighbor_weights`, but 0 without
        weights.
    """
    result: Tensor = torch.ops.torch_knn.aggregate_neighbors(values, indices, weights, reduce)
    return result


def softmin(
    query: Tensor,
    corpus: Tensor,
    temperature: Tensor,
    metric: str = "sqeuclidean",
    bias: Tensor | None = None,
    query_ptr: Tensor | None = None,
    corpus_ptr: Tensor | None = None,
    query_mask: Tensor | None = None,
    corpus_mask: Tensor | None = None,
    query_group: Tensor | None = None,
    corpus_group: Tensor | None = None,
    same_group: bool = False,
    exclude_diagonal: bool = False,
) -> Tensor:
    """Computes a smooth form of the distance from each query to its nearest corpus row.

    For a temperature T, each query gets `-T * logsumexp(-(distance + bias) / T)` over the whole
    corpus. A search gives gradients to k rows, whereas this gives one to every row. It stores no
    matrix of all distances, in the forward or the backward pass. Forward-mode and second
    derivatives do store such matrices.

    Args:
        query: The queries, `[..., n, d]`.
        corpus: The corpus, `[..., m, d]`. Its batch dimensions broadcast with those of `query`. A
            row that holds NaN or infinity is left out.
        temperature: T, as a tensor that holds one positive number. It may stay on the CPU when the
            rows are on a GPU. As it falls, the result approaches the least distance.
        metric: `"sqeuclidean"`, `"euclidean"`, `"cosine"` or `"inner_product"`, which is negated as
            in :func:`~torch_knn.knn`.
        bias: One number for each corpus row, `[..., m]`, which is added to every distance from that
            row. Its leading dimensions are batch dimensions, so it cannot differ between the
            queries of an item. To give a row a mass w > 0, pass `-T * log(w)`. A bias of +inf
            leaves the row out.
        query_ptr: The offsets of a ragged batch of queries, as in :func:`~torch_knn.knn`.
        corpus_ptr: The offsets of the same batch in the corpus.
        query_mask: Which queries take part, as in :func:`~torch_knn.knn`.
        corpus_mask: Which corpus rows take part.
        query_group: The group of each query, as in :func:`~torch_knn.knn`.
        corpus_group: The group of each corpus row.
        same_group: If true, a query uses only the rows of its own group, instead of skipping them.
        exclude_diagonal: If true, skips the pair of query i and corpus row i, counted within each
            batch item. Use it when the queries are the corpus.

    Returns:
        The soft minimum of each query, `[..., n]`, which is differentiable in `query`, `corpus`,
        `temperature` and `bias`. A query that is masked, or has no eligible row, gets +inf and no
        gradient. Any other query that holds NaN or infinity gets NaN.

    Note:
        If you learn the temperature, drop the infinite results before you divide by it, and leave
        out rows without mass by `corpus_mask`. Otherwise your own arithmetic multiplies 0 by
        infinity in the backward pass, and the temperature's gradient is NaN.
    """
    result: Tensor = torch.ops.torch_knn.softmin(
        query,
        corpus,
        temperature,
        metric,
        bias,
        query_ptr,
        corpus_ptr,
        query_mask,
        corpus_mask,
        query_group,
        corpus_group,
        same_group,
        exclude_diagonal,
    )
    return result
