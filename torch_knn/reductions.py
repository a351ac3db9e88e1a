"""Typed, scriptable wrappers of the operators that reduce over neighbours or over all rows."""

import torch
from torch import Tensor


def aggregate_neighbors(
    values: Tensor, indices: Tensor, weights: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    """Combines each query's neighbours' values, without gathering them into one tensor.

    The result is `[..., n, c]`, or `[..., n]` for values `[m]`, and has the values' dtype. It is
    differentiable in the values and the weights.

    Args:
        values: `[..., m, c]` or `[m]`, of a floating-point dtype. Batch dimensions broadcast.
        indices: `[..., n, k]`. Padding takes no part, and a row of nothing else gives 0.
        weights: `[..., n, k]`. None stands for ones.
        reduce: `sum`, `mean`, `max` or `min`, of weight * value. The mean divides by the number of
            neighbours. Among equal maxima or minima, the first gets the gradient.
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
    """`-T * logsumexp(-(distance + bias) / T)` over the corpus, without a matrix of distances.

    The result is `[..., n]`, and +inf for a query with no eligible row. It is differentiable in
    query, corpus, temperature and bias.

    Args:
        query: `[..., n, d]`.
        corpus: `[..., m, d]`. Batch dimensions broadcast.
        temperature: T, a positive number in a tensor. As it falls, the result nears the least
            distance.
        metric: `sqeuclidean`, `euclidean`, `cosine` or `inner_product` (negated).
        bias: `[..., m]`, added to each distance from that corpus row. +inf leaves the row out.
        query_ptr: With `corpus_ptr`, offsets that cut 2-D inputs into the items of a ragged batch.
        query_mask: Like `corpus_mask`, one bool a row; only true rows take part.
        query_group: With `corpus_group`, one integer a row. Pairs in the same group are
            skipped. A negative group equals none.
        same_group: Keep only the pairs in the same group instead.
        exclude_diagonal: Skips the pair of an item's query i and its corpus row i.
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
