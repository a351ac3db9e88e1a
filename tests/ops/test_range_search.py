import math

import pytest
import torch
from oracle import BINARY_METRICS, P, all_pairs, eligible_pairs, pair_distances

import torch_knn
from torch_knn import range_search
from torch_knn.diagnostics import force_path


def assert_ranges(found, matrix, r, **labels):
    """`matrix` holds the library's own distances, whose bits the result must have."""
    is_hit = eligible_pairs(matrix, **labels) & (matrix <= r)
    distances, indices = matrix.where(is_hit, math.nan).sort(stable=True)
    is_entry = ~distances.isnan()
    assert found.offsets[0] == 0
    assert torch.equal(found.offsets.diff(), is_hit.sum(1))
    assert torch.equal(found.indices, indices[is_entry])
    assert torch.equal(found.distances, distances[is_entry])


def lopsided(rows, width, device):
    """Some queries find nothing, and some thousands."""
    x = torch.randn(rows, width, device=device)
    x[::2] = x[0] + x[::2] * torch.rand(len(x[::2]), 1, device=device) ** 2
    return x


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
@pytest.mark.parametrize("width", [3, 40])
def test_every_metric(device, real_metric, dtype, width):
    query, corpus = lopsided(2700, width, device).to(dtype).tensor_split([70])
    matrix = all_pairs(query, corpus, real_metric)
    r = float(matrix.flatten().kthvalue(matrix.numel() // 8).values)
    found = range_search(query, corpus, r, real_metric, P)
    assert_ranges(found, matrix, r)
    assert found.offsets.diff().max() > 300


@pytest.mark.parametrize("metric", BINARY_METRICS)
def test_bits(backend, metric):
    query, corpus = (torch.rand(900, 70, device=backend) < 0.3).tensor_split([150])
    matrix = all_pairs(query, corpus, metric)
    r = float(matrix.median())
    assert_ranges(range_search(query, corpus, r, metric), matrix, r)


@pytest.mark.sanitizer
@pytest.mark.parametrize("share", [0.001, 0.2])
@pytest.mark.parametrize("has_masks", [False, True])
def test_every_path(backend, metric, share, has_masks):
    query, corpus = (lopsided(5300, 24, backend) + 3).tensor_split([300])
    corpus[::50, 3] = math.nan
    corpus[1] *= 1e6
    query[1] *= 1e6
    masks = {"query_mask": query[:, 1] > 2, "corpus_mask": corpus[:, 2] > 2} if has_masks else {}
    matrix = all_pairs(query, corpus, metric)
    r = float(matrix[:40].nanquantile(share, interpolation="lower"))
    assert_ranges(range_search(query, corpus, r, metric, **masks), matrix, r, **masks)


@pytest.mark.parametrize("width", [2, 20])
@pytest.mark.parametrize("path", ["auto", "spatial", "filter"])
def test_ragged_batches_with_ties(device, width, path):
    query, corpus = torch.randint(3, (2400, width), device=device).float().tensor_split([200])
    labels = {
        "query_ptr": torch.tensor([2, 9, 9, 30, 190], device=device),
        "corpus_ptr": torch.tensor([1, 40, 90, 90, 2150], device=device, dtype=torch.int32),
        "query_mask": torch.rand(200, device=device) < 0.9,
    }
    with force_path(path):
        found = range_search(query, corpus, width, "sqeuclidean", **labels)
    assert_ranges(found, all_pairs(query, corpus, "sqeuclidean"), width, **labels)


@pytest.mark.usefixtures("several_threads")
@pytest.mark.parametrize("queries", [1, 5])
def test_a_few_queries_share_a_long_corpus(device, queries):
    query, corpus = lopsided(40_000, 24, device).tensor_split([queries])
    assert_ranges(range_search(query, corpus, 6.0), all_pairs(query, corpus, "euclidean"), 6.0)


@pytest.mark.cuda
def test_many_hits_of_wide_rows_take_little_memory():
    query, corpus = torch.randn(5000, 4096, device="cuda").tensor_split([2000])
    every = torch.arange(3000, device="cuda").expand(2000, -1)
    matrix = torch_knn.neighbor_distance(query, corpus, every)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = range_search(query.requires_grad_(), corpus, 1000.0)
    found.distances.sum().backward()
    # A copy of its query for every 32 hits would take 3 GB.
    assert torch.cuda.max_memory_allocated() - before < 2e9
    assert_ranges(found, matrix, 1000.0)


@pytest.mark.parametrize("rows", [30, 31, 32, 124, 125, 248, 249, 993])
@pytest.mark.parametrize("r", [-1.0, 0.0, 1e300, math.inf])
@pytest.mark.parametrize("path", ["auto", "filter"])
def test_all_rows_or_none(device, rows, r, path):
    x = torch.zeros(rows + 5, 2, device=device)
    x[rows:] = 1
    with force_path(path):
        found = range_search(x[:3], x, r)
    assert_ranges(found, all_pairs(x[:3], x, "euclidean"), r)


@pytest.mark.cuda
@pytest.mark.parametrize("spread", [1.0, 1e-3])
def test_a_large_search_repeats_and_equals_radius(metric, spread):
    x = spread * lopsided(130_000, 64, "cuda") + torch.randn(5, 64, device="cuda").repeat(26_000, 1)
    query, corpus = x.tensor_split([3000])
    nearest = torch_knn.knn(query, corpus, 1000, metric).distances
    r = float(nearest[:, -1].quantile(0.05))
    padded = torch_knn.radius(query, corpus, r, 30_000, metric)
    is_entry = padded.indices >= 0
    assert not is_entry[:, -1].any()
    for _ in range(3):
        found = range_search(query, corpus, r, metric)
        assert torch.equal(found.offsets.diff(), is_entry.sum(1))
        assert torch.equal(found.indices, padded.indices[is_entry])
        assert torch.equal(found.distances, padded.distances[is_entry])


def test_a_query_that_is_not_finite_shows(backend):
    x = torch.eye(4, 20, device=backend)
    query = x.clone()
    query[1:3, 0] = torch.tensor([math.nan, math.inf])
    mask = torch.tensor([True, True, False, True], device=backend)
    for rows in (query, query.clone().requires_grad_()):
        found = range_search(rows, x, 0.5, query_mask=mask)
        assert found.offsets.tolist() == [0, 1, 2, 2, 3]
        assert found.indices.tolist() == [0, -1, 3]
        assert found.distances.isnan().tolist() == [False, True, False]


def test_empty_input(device):
    x = torch.randn(4, 3, device=device, requires_grad=True)
    for query, corpus in [(x[:0], x), (x, x[:0]), (x, x + 99)]:
        found = range_search(query, corpus, 1.0)
        assert found.offsets.tolist() == [0] * (len(query) + 1)
        assert found.distances.shape == found.indices.shape == (0,)
        assert torch.autograd.grad(found.distances.sum(), x)[0].eq(0).all()


def test_gradients_equal_the_formula_s(device, real_metric):
    query, corpus = lopsided(400, 5, device).double().tensor_split([20])
    inputs = query.requires_grad_(), corpus.requires_grad_()
    r = float(all_pairs(query.detach(), corpus.detach(), real_metric).quantile(0.15))
    found = range_search(query, corpus, r, real_metric, P)
    with torch.no_grad():
        assert torch.equal(
            found.distances, range_search(query, corpus, r, real_metric, P).distances
        )
    rows = torch.repeat_interleave(found.offsets.diff())
    plain = pair_distances(query[rows], corpus, found.indices[:, None], real_metric)[:, 0]
    upstream = torch.randn_like(plain)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, inputs, upstream) for each in (found.distances, plain))
    )


def test_higher_and_forward_derivatives(device):
    inputs = [
        torch.randn(n, 3, dtype=torch.float64, device=device).requires_grad_() for n in (3, 6)
    ]

    def distances(query, corpus):
        return range_search(query, corpus, 2.5).distances

    options = {"nondet_tol": 1e-12}
    assert torch.autograd.gradcheck(distances, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(distances, inputs, check_fwd_over_rev=True, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, ptr: range_search(x[None], x, 1.0), r"query must have shape \[rows, columns\]"),
        (lambda x, ptr: range_search(x, x[:, :1], 1.0), "corpus must have as many columns"),
        (lambda x, ptr: range_search(x, x.to_sparse(), 1.0), "corpus must be a dense tensor"),
        (lambda x, ptr: range_search(x, x, math.nan), "r must be a number"),
        (lambda x, ptr: range_search(x, x, 1.0, "taxi"), "metric must be one of"),
        (lambda x, ptr: range_search(x, x, 1.0, query_ptr=ptr), "must be given together"),
        (
            lambda x, ptr: range_search(x, x, 1.0, query_ptr=ptr, corpus_ptr=ptr + 1),
            r"corpus_ptr must be non-decreasing and within \[0, 4\], got 5",
        ),
    ],
)
def test_bad_input(device, call, message):
    with pytest.raises(RuntimeError, match=message):
        call(torch.zeros(4, 2, device=device), torch.tensor([0, 4], device=device))
