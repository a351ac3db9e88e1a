"""Whole results of the pipelined kernels, many times over, on lopsided data.

A missing fence shows only when one warp falls far behind the others, and then in a few rows of many
thousands. So some queries here have thousands of near-ties to list and others have none, and every
row is compared. compute-sanitizer's racecheck does not find a missing proxy fence.
"""

import pytest
import torch
from devices import cuda_paths, posing_as
from hard_rows import KINDS
from index_oracle import clustered
from oracle import assert_same

import torch_knn
from torch_knn import GraphIndex, IVFIndex, diagnostics

pytestmark = pytest.mark.cuda

ROWS = 60_000
RUNS = 12


def lopsided(width, spread, loose_share):
    """Thirty tight clusters, and then rows that belong to none."""
    centres = torch.randn(30, width, device="cuda")
    x = centres[torch.randint(30, (ROWS,))] + spread * torch.randn(ROWS, width, device="cuda")
    x[ROWS - int(loose_share * ROWS) :].normal_()
    return x


@pytest.mark.parametrize("loose_share", [0, 0.25])
@pytest.mark.parametrize(
    ("width", "spread", "k", "metric"),
    [
        (16, 1e-4, 100, "euclidean"),
        (32, 1e-2, 100, "euclidean"),
        (64, 1e-4, 10, "cosine"),
        (128, 1e-4, 100, "euclidean"),
        (144, 1e-2, 200, "inner_product"),
        (272, 1e-2, 30, "sqeuclidean"),
    ],
)
@pytest.mark.parametrize("path", ["wgmma", "mma", "int8", "skip"])
def test_the_filter_equals_the_direct_search(path, width, spread, k, metric, loose_share):
    if path not in cuda_paths():
        pytest.skip("this GPU lacks the path")
    x = lopsided(width, spread, loose_share)
    with diagnostics.force_path("direct"):
        expected = torch_knn.knn_graph(x, k, metric)
    with diagnostics.force_path(path):
        for _ in range(RUNS):
            assert_same(torch_knn.knn_graph(x, k, metric), expected)


def repeats(path, *arguments):
    """Returns the last search's record."""
    if path not in cuda_paths() or "mma" not in cuda_paths():
        pytest.skip("this GPU lacks the path")
    with diagnostics.force_path("direct"):
        expected = torch_knn.knn(*arguments)
    with diagnostics.force_path(path):
        for _ in range(RUNS):
            assert_same(torch_knn.knn(*arguments), expected)
    return diagnostics.last_search()


@pytest.mark.parametrize("card", [None, "RTX 4090"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_rounds_that_a_large_search_chooses(kind, card):
    """The queries fill several chunks, and the last third of them are of another kind."""
    corpus, query = KINDS[kind](170_000, 64).cuda(), KINDS[kind](60_000, 64).cuda()
    query[40_000:] = corpus[:20_000] + 0.1 * torch.randn(20_000, 64, device="cuda")
    with posing_as(card):
        record = repeats("auto", query, corpus, 10)
    if kind in ("plain", "zeros and ones"):
        assert record.path == "int8"


@pytest.mark.parametrize("width", [32, 128])
def test_queries_far_larger_than_the_rows(width):
    corpus = torch.randn(400_000, width, device="cuda")
    record = repeats("auto", 15 * torch.randn(10_000, width, device="cuda"), corpus, 10)
    assert record.redone_queries < 1000


@pytest.mark.parametrize("card", [None, "RTX 4090"])
@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
def test_bits_equal_the_direct_search(metric, card):
    x = lopsided(700, 0.1, 0.25) > 0
    with posing_as(card):
        repeats("filter", x[::3], x, 20, metric)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("queries", [5, 60, 128])
def test_the_fused_search_equals_the_direct_one(metric, queries, dtype):
    x = (25 * lopsided(400, 0.05, 0.25)).to(dtype)
    assert repeats("fused", x[torch.randint(ROWS, (queries,))], x, 20, metric).path == "fused"


@pytest.mark.parametrize(("queries", "rows", "width"), [(ROWS, 700, 64), (300, ROWS, 140)])
@pytest.mark.parametrize("spread", [1e-3, 0.1])
def test_the_nearest_search_equals_the_direct_one(metric, queries, rows, width, spread):
    x = lopsided(width, spread, 0.25)
    query, corpus = x[torch.randint(ROWS, (queries,)).sort().values], x[torch.randperm(ROWS)[:rows]]
    assert repeats("nearest", query, corpus + 1e-3, 1, metric).path == "nearest"


@pytest.mark.parametrize("path", ["matrix", "filter", "pruned"])
@pytest.mark.parametrize("k", [300, 4500])
def test_many_neighbours_equal_the_direct_search(path, k):
    x = lopsided(300, 0.1, 0.25)
    assert repeats(path, x[::60], x, k).path != "direct"


def test_refinements_on_several_streams_share_the_gpu():
    """Their blocks wait for one another, and cannot all run at once."""
    x = lopsided(64, 1e-4, 0.25)
    expected = torch_knn.knn_graph(x, 10)
    torch.cuda.synchronize()
    found = []
    for _ in range(RUNS):
        with torch.cuda.stream(torch.cuda.Stream()):
            found.append(torch_knn.knn_graph(x, 10))
    torch.cuda.synchronize()
    for each in found:
        assert_same(each, expected)


@pytest.mark.parametrize("width", [32, 64, 96, 200])
def test_pairwise_products_repeat_while_some_warps_redo_pairs(width):
    # Copies of a few rows give each tile some pairs that cancel, but too few to give it up.
    x = torch.randn(8192, width, device="cuda")
    x[::8] = x[0] + 1e-4 * torch.randn(1024, width, device="cuda")
    with diagnostics.force_path("direct"):
        expected = torch_knn.pairwise_distance(x)
    with diagnostics.force_path("filter"):
        first = torch_knn.pairwise_distance(x)
        torch.testing.assert_close(first, expected, rtol=1e-4, atol=0)
        for _ in range(RUNS):
            assert torch.equal(torch_knn.pairwise_distance(x), first)


@pytest.mark.parametrize("width", [16, 128])
def test_the_scan_of_lists_equals_measuring_them(width):
    x = lopsided(width, 1e-3, 0.25)
    index = IVFIndex.build(x, 64)
    with diagnostics.force_path("direct"):
        expected = index.search(x, 20, 4)
    with diagnostics.force_path("filter"):
        for _ in range(RUNS):
            assert_same(index.search(x, 20, 4), expected)


@pytest.mark.parametrize("width", [16, 128])
@pytest.mark.parametrize("build", [IVFIndex.build, GraphIndex.build])
def test_a_search_for_a_recall_repeats(width, build):
    """Kernels list the queries given up, and the unmasked rows, in no fixed order."""
    x = clustered(60_000, 8, "cuda") @ torch.randn(8, width, device="cuda")
    index, mask = build(x), x[:, 0] > x[:, 0].quantile(0.8)
    with diagnostics.force_path("filter"):
        first = index.search(x[:5000], 20, corpus_mask=mask)
        assert 0 < diagnostics.last_search().redone_queries < 5000
        for _ in range(RUNS):
            assert_same(index.search(x[:5000], 20, corpus_mask=mask), first)
    assert torch_knn.recall(first, torch_knn.knn(x[:5000], x, 20, corpus_mask=mask)) > 0.9
