"""softmin and the gradients of all distances in plain float64 PyTorch."""

import math

import torch
from oracle import distances, eligible_pairs, failed_queries, item_of_rows

import torch_knn


@torch.no_grad()
def distance_gradients(query, corpus, metric, upstream):
    """By differences, for [..., n, d] and [..., m, d]. Each gradient comes with the sum of its
    terms' lengths, beside which its error must be small."""
    matrix = distances(query, corpus, metric)
    q, x = (rows.detach().double().nan_to_num(0, 0, 0) for rows in (query, corpus))
    weights = upstream.double().where(matrix.isfinite(), 0)
    if metric == "euclidean":
        weights = (weights / matrix).where(matrix > 0, 0)

    def of_side(own, other, weights):
        batch = weights.shape[:-2]
        factor = 2 if metric == "sqeuclidean" else 1
        if metric == "cosine":
            norms = own.norm(dim=-1, keepdim=True)
            factor = (1 / norms).where(norms > 0, 0)
            own, other = own * factor, torch.nn.functional.normalize(other, dim=-1, eps=1e-300)
        sums, sizes = [], []
        step = max(1, 2 ** (18 if own.is_cpu else 24) // max(1, batch.numel() * other.numel()))
        for rows, part in zip(own.split(step, -2), weights.split(step, -2), strict=True):
            rows = rows[..., None, :] * (metric != "inner_product")
            terms = part[..., None] * (rows - other[..., None, :, :])
            sums.append(terms.sum(-2))
            sizes.append(terms.norm(dim=-1).sum(-1, keepdim=True))
        total, size = torch.cat(sums, -2), torch.cat(sizes, -2)
        if metric == "cosine":
            total = total - own * (total * own).sum(-1, keepdim=True)
            # A unit vector is rounded, however near the other.
            size = size + 1e-2 * weights.abs().sum(-1, keepdim=True)
        return (factor * total).sum_to_size(own.shape), (factor * size).sum_to_size(
            *own.shape[:-1], 1
        )

    return of_side(q, x, weights), of_side(x, q, weights.mT)


def assert_rows_close(got, expected, size, allowed, floor=0.0):
    error = (got.double() - expected).norm(dim=-1, keepdim=True)
    wrong = ~(error <= allowed * size + floor)
    assert not wrong.any(), f"{int(wrong.sum())} rows err by up to {(error / size)[wrong].max()}"


def soft_weights(query, corpus, temperature, metric, bias, exclude_diagonal=False, **rules):
    """The softmins, each pair's weight, and its distance."""
    matrix = distances(query, corpus, metric)
    eligible = eligible_pairs(matrix, **rules)
    if exclude_diagonal:
        own, other = (torch.arange(size, device=matrix.device) for size in matrix.shape[-2:])
        if "query_ptr" in rules:
            own, other = (
                rows - ptr[(item_of_rows(ptr, len(rows), 1) - 1)]
                for rows, ptr in ((own, rules["query_ptr"]), (other, rules["corpus_ptr"]))
            )
        eligible &= own[:, None] != other
    costs = (matrix + bias.double()[..., None, :]).where(eligible, math.inf)
    logits = -costs / float(temperature)
    softmins = -float(temperature) * logits.logsumexp(-1)
    softmins = softmins.masked_fill(failed_queries(query, **rules), math.nan)
    weights = logits.softmax(-1).where(softmins.isfinite()[..., None], 0)
    return softmins, weights, matrix.nan_to_num(0, 0, 0)


def check_softmin(query, corpus, temperature, metric="sqeuclidean", bias=None, **rules):
    """The result and all four gradients. The temperature must be well above the rounding of the
    costs, or the weights would be ill-conditioned."""
    dtype = torch.float64 if query.dtype == torch.float64 else torch.float32
    if bias is None:
        bias = corpus.new_zeros(corpus.shape[-2], dtype=dtype)
    temperature = torch.tensor(temperature, dtype=dtype, device=query.device)
    inputs = [part.detach().requires_grad_() for part in (query, corpus, temperature, bias)]
    got = torch_knn.softmin(*inputs[:3], metric, inputs[3], **rules)
    expected, weights, matrix = soft_weights(query, corpus, temperature, metric, bias, **rules)
    allowed = 1e-4 if dtype == torch.float32 else 1e-11
    assert got.dtype == dtype
    torch.testing.assert_close(
        got.double(), expected, rtol=allowed / 10, atol=allowed * float(temperature), equal_nan=True
    )

    upstream = torch.randn_like(got).where(expected.isfinite(), math.nan)
    gradients = torch.autograd.grad(got, inputs, upstream)
    of_costs = upstream.nan_to_num()[..., None] * weights
    # A weight errs as its cost does, over the temperature.
    allowed *= 1 + float((weights * matrix.abs()).sum(-1).max()) / float(temperature) / 30
    floor = 1e-20
    for ours, (total, size) in zip(
        gradients[:2], distance_gradients(query, corpus, metric, of_costs), strict=True
    ):
        assert_rows_close(ours, total, size, allowed, floor)
    total, size = (part.sum(-2).sum_to_size(bias.shape) for part in (of_costs, of_costs.abs()))
    assert_rows_close(gradients[3][..., None], total[..., None], size[..., None], allowed, floor)
    terms = of_costs * weights.log().nan_to_num(0, 0, 0)
    size = terms.abs().sum() + of_costs.abs().sum() / 10
    assert (gradients[2] - terms.sum()).abs() <= allowed * size
    return got.detach(), gradients
