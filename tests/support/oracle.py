"""The contract in plain float64 PyTorch, and checks of results against it."""

import math

import torch

import torch_knn

PRODUCT_METRICS = ["euclidean", "sqeuclidean", "cosine", "inner_product"]
METRICS = [*PRODUCT_METRICS, "manhattan", "chebyshev", "minkowski", "correlation"]
SPATIAL_METRICS = ["euclidean", "sqeuclidean", "manhattan", "chebyshev", "minkowski"]
BINARY_METRICS = ["hamming", "jaccard"]
# The exponent that the checks here pass.
P = 2.5
EXPONENTS = {
    "euclidean": 2,
    "sqeuclidean": 2,
    "manhattan": 1,
    "chebyshev": math.inf,
    "minkowski": P,
}


def centred(rows):
    rows = rows - rows[..., :1]
    return rows - rows.mean(-1, keepdim=True)


def of_columns(q, x, metric):
    """The metrics that compare column by column, on rows that broadcast."""
    if metric in ("euclidean", "sqeuclidean"):
        return (q - x).square().sum(-1) ** (0.5 if metric == "euclidean" else 1)
    size = (q - x).abs()
    if metric == "chebyshev":
        return torch.nn.functional.pad(size, (0, 1)).amax(-1)
    if metric == "minkowski":
        return size.pow(P).sum(-1).pow(1 / P)
    if metric == "hamming":
        return size.sum(-1) / max(q.shape[-1], 1)
    return size.sum(-1) / (q.maximum(x).sum(-1).clamp_min(1) if metric == "jaccard" else 1)


def distances(query, corpus, metric):
    """[..., n, m], with NaN for non-finite rows."""
    q, x = query.double(), corpus.double()
    finite = q.isfinite().all(-1)[..., :, None] & x.isfinite().all(-1)[..., None, :]
    if metric == "inner_product":
        result = -(q @ x.mT)
    elif metric in ("cosine", "correlation"):
        q, x = (centred(q), centred(x)) if metric == "correlation" else (q, x)
        norms = q.norm(dim=-1)[..., :, None] * x.norm(dim=-1)[..., None, :]
        result = 1 - torch.where(norms > 0, (q @ x.mT) / norms, 0)
    elif metric in EXPONENTS and x.is_cpu:
        by_differences = "donot_use_mm_for_euclid_dist"
        result = torch.cdist(q, x, EXPONENTS[metric], by_differences)
        result = result.square() if metric == "sqeuclidean" else result
    else:
        # Small parts stay in a CPU's cache.
        rows = max(1, 2 ** (17 if x.is_cpu else 24) // max(1, x.numel()))
        parts = [
            of_columns(p[..., :, None, :], x[..., None, :, :], metric) for p in q.split(rows, -2)
        ]
        result = torch.cat(parts, -2)

    return torch.where(finite, result, math.nan)


def pair_distances(query, corpus, indices, metric):
    """Differentiable, for 2-D inputs without padding or singular pairs."""
    q, x = query[:, None], corpus[indices]
    if metric == "inner_product":
        return -(q * x).sum(-1)
    if metric in ("cosine", "correlation"):
        q, x = (centred(q), centred(x)) if metric == "correlation" else (q, x)
        return 1 - (q * x).sum(-1) / (q.norm(dim=-1) * x.norm(dim=-1))
    return of_columns(q, x, metric)


def assert_accurate(got, query, corpus, metric, allowance=1):
    """`got` is the whole [..., n, m] matrix."""
    expected = distances(query, corpus, metric)
    if metric in ("cosine", "correlation"):
        allowed = torch.full_like(expected, 2e-6)
    elif metric == "inner_product":
        q, x = query.double().norm(dim=-1), corpus.double().norm(dim=-1)
        allowed = 2e-6 * q[..., :, None] * x[..., None, :]
    else:
        allowed = 1e-5 * expected
    if got.dtype == torch.float64:
        allowed = allowed * 1e-8
    assert torch.equal(got.isnan(), expected.isnan())
    overflowed = got.isinf() & (got == expected.to(got.dtype))
    wrong = ((got - expected).abs() > allowance * allowed) & ~overflowed
    assert not wrong.any(), f"{got[wrong][:5]} should be {expected[wrong][:5]}"


def all_pairs(query, corpus, metric):
    """The library's own distance of every pair, checked against float64."""
    every = torch.arange(corpus.shape[-2], device=query.device).expand(query.shape[-2], -1)
    matrix = torch_knn.neighbor_distance(query, corpus, every, metric, P)
    assert_accurate(matrix, query, corpus, metric)
    return matrix


def item_of_rows(ptr, rows, outside):
    positions = torch.arange(rows, device=ptr.device)
    item = torch.bucketize(positions, ptr.long(), right=True)
    return torch.where((item == 0) | (item == len(ptr)), outside, item)


def eligible_pairs(
    matrix,
    query_ptr=None,
    corpus_ptr=None,
    query_mask=None,
    corpus_mask=None,
    query_group=None,
    corpus_group=None,
    same_group=False,
    exclude_self=False,
):
    n, m = matrix.shape[-2:]
    eligible = ~matrix.isnan()
    if query_ptr is not None:
        eligible &= item_of_rows(query_ptr, n, -1)[:, None] == item_of_rows(corpus_ptr, m, -2)
    if query_mask is not None:
        eligible &= query_mask[..., :, None]
    if corpus_mask is not None:
        eligible &= corpus_mask[..., None, :]
    if query_group is not None:
        own = query_group[..., :, None]
        eligible &= ((own == corpus_group[..., None, :]) & (own >= 0)) == same_group
    if exclude_self:
        eligible &= ~torch.eye(n, dtype=torch.bool, device=matrix.device)
    return eligible


def failed_queries(query, query_ptr=None, query_mask=None, **_):
    """Those that take part, and are not finite."""
    failed = ~query.isfinite().all(-1)
    if query_ptr is not None:
        failed &= item_of_rows(query_ptr, len(query), -1) >= 0
    return failed if query_mask is None else failed & query_mask


def full_sort(matrix, k, largest=False, query=None, **rules):
    """The first k eligible pairs by (distance, index), padded; NaN where `query` has failed."""
    eligible = eligible_pairs(matrix, **rules)
    order = torch.where(eligible, -matrix if largest else matrix, math.nan).argsort(stable=True)
    order = order[..., :k]
    found = eligible.gather(-1, order)
    padding = -math.inf if largest else math.inf
    missing = (0, k - order.shape[-1])
    pad = torch.nn.functional.pad
    chosen = pad(matrix.gather(-1, order).where(found, padding), missing, value=padding)
    if query is not None:
        chosen = chosen.masked_fill(failed_queries(query, **rules)[..., None], math.nan)
    return torch_knn.Neighbors(chosen, pad(order.where(found, -1), missing, value=-1))


def assert_same(got, expected):
    for name, a, b in zip(("indices", "distances"), got[::-1], expected[::-1], strict=True):
        torch.testing.assert_close(
            a, b, rtol=0, atol=0, equal_nan=True, msg=lambda text, name=name: f"{name}: {text}"
        )


def check_knn(query, corpus, k, metric="euclidean", **options):
    got = torch_knn.knn(query, corpus, k, metric, P, **options)
    assert_same(got, full_sort(all_pairs(query, corpus, metric), k, query=query, **options))
    return got


def check_graph(x, k, metric="euclidean", ptr=None, mask=None, group=None, **options):
    got = torch_knn.knn_graph(x, k, metric, P, ptr=ptr, mask=mask, group=group, **options)
    expected = full_sort(
        all_pairs(x, x, metric),
        k,
        query=x,
        query_ptr=ptr,
        corpus_ptr=ptr,
        query_mask=mask,
        corpus_mask=mask,
        query_group=group,
        corpus_group=group,
        same_group=options.get("same_group", False),
        exclude_self=not options.get("include_self", False),
    )
    assert_same(got, expected)
    return got


def check_select(values, k, largest=False, exclude_diagonal=False, lengths=None):
    matrix = values.double()
    if lengths is not None:
        columns = torch.arange(values.shape[-1], device=values.device)
        matrix = matrix.where(columns < lengths[..., None], math.nan)
    if exclude_diagonal:
        matrix = matrix.where(torch.eye(*values.shape[-2:], device=values.device) == 0, math.nan)
    chosen, indices = full_sort(matrix, k, largest)
    if not values.is_floating_point():
        chosen = chosen.clamp(torch.iinfo(values.dtype).min, torch.iinfo(values.dtype).max)
    got = torch_knn.select_k(values, k, largest, exclude_diagonal, lengths)
    assert_same(got, (chosen.to(values.dtype), indices))


def greedy(x, first, count, eligible):
    gaps, chosen = torch.where(eligible, math.inf, -1), [first]
    while len(chosen) < min(count, int(eligible.sum())):
        gaps = gaps.minimum((x - x[chosen[-1]]).square().sum(1).nan_to_num())
        gaps[chosen[-1]] = -1
        chosen.append(int(gaps.argmax()))
    return chosen + [-1] * (count - len(chosen))
