"""The CUDA filter in clustered order, where it skips tiles."""

import math
import random
from functools import partial

import pytest
import torch
from devices import cuda_paths
from oracle import all_pairs, assert_same, full_sort
from random_data import KINDS, values_of

import torch_knn
from torch_knn import diagnostics

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def _needs_the_filter():
    if "skip" not in cuda_paths():
        pytest.skip("needs sm_80")


def blobs(rows, width):
    centres = 5 * torch.randn(10, width, generator=torch.Generator().manual_seed(0))
    return (centres[torch.randint(10, (rows,))] + torch.randn(rows, width)).cuda()


def search_both_ways(search):
    """Checks against the search that measures every pair, and returns the record."""
    with diagnostics.force_path("direct"):
        expected = search()
    with diagnostics.force_path("skip"):
        assert_same(search(), expected)
    assert diagnostics.last_search().path == "skip"
    return diagnostics.last_search()


@pytest.mark.parametrize("name", ["euclidean", "sqeuclidean", "cosine"])
@pytest.mark.parametrize("kind", ["plain", "offset", "outliers", "masked", "nan", "zeros"])
@pytest.mark.parametrize("width", [20, 300])
def test_far_tiles_are_skipped(name, kind, width):
    query, corpus, options = blobs(20_001, width), blobs(50_001, width), {}
    if kind == "offset":
        query, corpus = query + 100, corpus + 100
    elif kind == "outliers":
        corpus[:3] *= 1e6
        query[:2] = corpus[:2]
    elif kind == "masked":
        masks = [torch.rand(len(rows), device="cuda") < 0.5 for rows in (query, corpus)]
        query[~masks[0]] = corpus[~masks[1]] = math.nan
        options = {"query_mask": masks[0], "corpus_mask": masks[1]}
    elif kind == "nan":
        query[::7, 0] = corpus[::3, 1] = math.nan
    elif kind == "zeros":
        query[5] = corpus[:4] = 0
    record = search_both_ways(lambda: torch_knn.knn(query, corpus, 10, name, **options))
    assert record.skipped_share > 0.5
    assert record.redone_queries <= 2


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("k", [1, 6, 100])
def test_neighbours_that_lie_on_the_parting_plane(axes, k):
    """On a grid, the bound is as tight as can be, and ties decide."""
    side = torch.arange({1: 2000, 2: 150, 3: 30}[axes], device="cuda").float()
    grid = torch.cartesian_prod(*[side] * axes).view(-1, axes).repeat(9 if axes == 1 else 1, 1)
    x = grid[torch.randperm(len(grid))]
    assert search_both_ways(lambda: torch_knn.knn_graph(x, k)).skipped_share > 0.3


@pytest.mark.parametrize("kind", sorted(set(KINDS)))
def test_random_shapes(kind):
    draw, shares = random.Random(kind), []
    for _ in range(20):
        width, metric = draw.choice([1, 2, 3, 9, 40]), draw.choice(["euclidean", "cosine"])
        query, corpus = (
            values_of(kind, (draw.randint(1000, 20_000), width)).float().cuda() for _ in range(2)
        )
        search = partial(torch_knn.knn, query, corpus, draw.randint(1, 60), metric)
        shares.append(search_both_ways(search).skipped_share)
    assert max(shares) > 0.2


def test_a_row_outside_the_packed_range_is_found():
    query, corpus = blobs(9000, 8), blobs(30_000, 8)
    far = torch.linspace(1e4, 1e6, 200, device="cuda")
    query[:200, 0], corpus[:200, 0] = far, far * 1.01
    search_both_ways(lambda: torch_knn.knn(query, corpus, 3))


def test_queries_from_elsewhere_and_a_large_k():
    query, corpus = 9 * torch.randn(3000, 24, device="cuda"), blobs(40_000, 24)
    search_both_ways(lambda: torch_knn.knn(query, corpus, 700))


@pytest.mark.parametrize("path", ["auto", "mma"])
def test_a_large_search_skips_by_itself_within_the_memory_limit(path):
    x, k = blobs(450_000, 32), 12
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with diagnostics.force_path(path):
        found = torch_knn.knn_graph(x, k, include_self=True)
    assert torch.cuda.max_memory_allocated() - before <= len(x) * k * 16 + 2 * x.nbytes + 2**30
    assert diagnostics.last_search().skipped_share > 0.7
    expected = full_sort(all_pairs(x[::2999], x, "euclidean"), k)
    assert_same([part[::2999] for part in found], expected)


@pytest.mark.parametrize("in_order", [False, True])
def test_it_replays_in_a_graph(in_order, request):
    if in_order:
        request.getfixturevalue("deterministic")
    x, graph = blobs(450_000, 16), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = torch_knn.knn_graph(x, 5)
    x.normal_()
    graph.replay()
    with diagnostics.force_path("auto"):
        assert_same(captured, torch_knn.knn_graph(x, 5))
    assert diagnostics.last_search().path == "skip"


@pytest.mark.sanitizer
def test_every_kernel():
    x = blobs(1500, 20)
    x[0], x[1] = math.nan, 1e9
    search_both_ways(lambda: torch_knn.knn(x[:700], x, 4))
