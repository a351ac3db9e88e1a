"""Data and sizes on which a search by matrix product, or with fixed buffers, goes wrong."""

import math

import pytest
import torch
from oracle import all_pairs, assert_same, check_graph, check_knn, full_sort

import torch_knn
from torch_knn import diagnostics

ROWS = 6000


def close_and_far_from_the_origin():
    return 5000 + 0.01 * torch.randint(0, 12, (ROWS, 24))


def identical_rows():
    x = torch.randn(ROWS, 24)
    x[torch.rand(ROWS) < 0.7] = x[0].clone()
    return x


def integer_grid():
    return torch.cartesian_prod(*[torch.arange(18.0)] * 3)[torch.randperm(18**3)]


def with_rows_scaled(factor):
    x = torch.randn(ROWS, 24)
    x[[0, 77, ROWS // 2]] *= factor
    return x


def non_finite_rows():
    x = torch.randn(ROWS, 24)
    x[0::7, 3], x[1::11, 23], x[2::13] = math.nan, math.inf, -math.inf
    return x


def zero_rows():
    return torch.randn(ROWS, 24).abs() * (torch.rand(ROWS, 1) < 0.9)


def tight_distant_clusters():
    return torch.randn(ROWS, 24) + 1000 * torch.randn(5, 24)[torch.randint(0, 5, (ROWS,))]


def shell_of_near_ties():
    x = torch.nn.functional.normalize(torch.randn(ROWS, 24))
    x[:50] *= 1e-4
    return x


DATA = {
    "offset": close_and_far_from_the_origin,
    "identical": identical_rows,
    "grid": integer_grid,
    "outliers": lambda: with_rows_scaled(1e6),
    "overflowing": lambda: with_rows_scaled(1e30),
    "vanishing": lambda: with_rows_scaled(1e-12),
    "non-finite": non_finite_rows,
    "zeros": zero_rows,
    "half-near-400": lambda: (400 + torch.randn(ROWS, 24)).half(),
    "tiny": lambda: 1e-6 * torch.randn(ROWS, 24),
    "huge": lambda: 1e8 * torch.randn(ROWS, 24),
    "beyond-float": lambda: 1e20 * torch.rand(ROWS, 24),
    "sorted": lambda: torch.randn(ROWS, 24).cumsum(0),
    "clusters": tight_distant_clusters,
    "shell": shell_of_near_ties,
}


@pytest.mark.parametrize("name", DATA)
def test_hard_data(backend, metric, name):
    x = DATA[name]().to(backend)
    matrix = all_pairs(x[:100], x, metric)
    for largest in (False, True):
        found = torch_knn.knn(x[:100], x, 10, metric, largest=largest)
        assert_same(found, full_sort(matrix, 10, largest, x[:100]))


@pytest.mark.parametrize("width", [16, 48])
@pytest.mark.parametrize("name", ["euclidean", "sqeuclidean"])
def test_values_that_round_the_worst_way(backend, name, width):
    """In fp16 the nearest row moves away by almost a whole step, and the next one closes in."""

    def row(steps):
        return torch.full((width,), 1 + steps / 1024)

    query, nearest, decoy = row(63.51), row(0.49), row(126.49)
    decoy[::8] += 1 / 1024
    # The zeros put the centre at the origin.
    corpus = torch.cat([torch.zeros(1000, width), decoy.expand(40, -1), nearest[None]])
    found = check_knn(query[None].to(backend), corpus.to(backend), 1, name)
    assert found.indices.item() == 1040
    assert diagnostics.last_search().redone_queries == 0


def test_float64_sums_that_overflow(backend):
    corpus = torch.tensor([[3e160, 4e160], [1e160, -1e160], [0, 2e160]], dtype=torch.float64).to(
        backend
    )
    found = torch_knn.knn(corpus.new_zeros(1, 2), corpus, 3)
    assert found.indices.tolist() == [[1, 2, 0]]
    assert found.distances[0].tolist() == pytest.approx([2**0.5 * 1e160, 2e160, 5e160], rel=1e-14)
    products = torch_knn.knn(corpus[1:2].abs(), corpus, 3, "inner_product")
    assert products.indices.tolist() == [[0, 2, 1]]
    assert products.distances.tolist() == [[-math.inf, -math.inf, 0]]


def test_masked_rows_may_hold_anything(backend, metric):
    x, mask = torch.randn(900, 20, device=backend), torch.rand(900, device=backend) < 0.4
    expected = check_graph(x, 6, metric, mask=mask)
    for junk in (math.nan, math.inf, 3e38):
        assert_same(
            torch_knn.knn_graph(x.where(mask[:, None], junk), 6, metric, mask=mask), expected
        )


def test_thousands_of_identical_rows_in_a_graph(backend):
    found = torch_knn.knn_graph(torch.full((3000, 20), 0.3, device=backend), 3)
    assert found.indices[:3].tolist() == [[1, 2, 3], [0, 2, 3], [0, 1, 3]]
    assert found.indices[3:].unique(dim=0).tolist() == [[0, 1, 2]]
    assert not found.distances.any()


@pytest.mark.parametrize(
    ("rows", "k"), [(30_000, 2049), (5000, 5000), (300, 1000), (40_000, 33_000)]
)
def test_large_k(backend, rows, k):
    check_knn(torch.randn(20, 18, device=backend), torch.randn(rows, 18, device=backend), k)


def test_65537_queries(backend):
    check_knn(torch.randn(65_537, 3, device=backend), torch.randn(140, 3, device=backend), 2)


def test_65537_items(backend):
    x = torch.randn(65_537, 4, 2, device=backend)
    dense = check_graph(x, 2)
    ptr = torch.arange(65_538, device=backend) * 4
    ragged = torch_knn.knn_graph(x.flatten(0, 1), 2, ptr=ptr)
    assert torch.equal(ragged.indices.view(-1, 4, 2), dense.indices + ptr[:-1, None, None])


def test_one_query_against_many_rows(backend, metric):
    check_knn(
        torch.randn(1, 20, device=backend), torch.randn(200_000, 20, device=backend), 9, metric
    )


def test_ragged_items_of_very_different_sizes(backend):
    ptr = torch.tensor([0, 0, 1, 1, 3, 2500, 2500, 2756, 2884, 3000, 3000], device=backend)
    check_graph(torch.randn(3000, 20, device=backend), 7, ptr=ptr)


@pytest.mark.parametrize("width", [784, 5000, 70_001])
def test_long_rows(backend, metric, width):
    # Equal terms make rounding errors add up rather than cancel.
    x = torch.cat([torch.randn(20, width), torch.randn(20, 1).expand(20, width)])
    check_knn(x[::2].to(backend), x.to(backend), 5, metric)


@pytest.mark.parametrize("k", [1, 3])
def test_a_product_that_cancels_after_overflow_ties_with_zero(device, k):
    query, corpus = torch.zeros(10_000, 100, device=device), torch.zeros(500, 100, device=device)
    query[:, :3] = torch.tensor([1e30, 1e30, 1e-30])
    corpus[1, :3] = torch.tensor([1e30, -1e30, 1e-30])
    found = torch_knn.knn(query, corpus, k, "inner_product")
    assert found.indices.eq(torch.arange(k, device=device)).all()
    assert not found.distances.signbit().any()


@pytest.mark.parametrize("metric", ["cosine", "inner_product"])
@pytest.mark.parametrize("k", [1, 50])
def test_a_zero_query_gets_the_first_rows_that_take_part(backend, metric, k):
    query, corpus = torch.randn(20, 32, device=backend), torch.randn(3000, 32, device=backend)
    query[::2], corpus[41], corpus[43] = 0, torch.nan, torch.inf
    query[1], query[1, -1] = 0, 1
    mask = torch.arange(3000, device=backend) > 40
    check_knn(query, corpus, k, metric, corpus_mask=mask)
    found = torch_knn.knn(query, corpus, k, metric, corpus_mask=mask).indices
    assert found[::2].tolist() == [[42, *range(44, 43 + k)]] * 10
