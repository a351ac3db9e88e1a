"""The fused search of a few queries, held to the direct search."""

import pytest
import torch
from devices import capability
from hard_rows import KINDS, check_knn_path, check_path

import torch_knn

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def _needs_tensor_cores():
    if capability() < (8, 0):
        pytest.skip("needs sm_80")


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("queries", "width", "k"), [(1, 32, 1), (20, 208, 10), (50, 48, 70), (130, 64, 3)]
)
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.uint8]
)
def test_every_dtype_is_read_as_it_is(metric, dtype, queries, width, k):
    shift = 128 * (dtype == torch.uint8)
    query, corpus = ((20 * torch.randn(rows, width) + shift).cuda() for rows in (queries, 5003))
    assert check_knn_path("fused", query, corpus.to(dtype), k, metric)[:2] == ("fused", 0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scale", [1, 1e-12, 1e12])
def test_hard_rows(metric, kind, scale):
    query, corpus = (scale * KINDS[kind](rows, 36).cuda() for rows in (15, 9000))
    assert check_knn_path("fused", query, corpus, 10, metric).path == "fused"


def test_neighbours_that_lie_together_in_the_corpus(metric):
    query, corpus = torch.randn(3, 40).cuda(), torch.randn(20_000, 40).cuda()
    corpus = corpus[torch_knn.pairwise_distance(query, corpus, metric)[0].argsort()]
    assert check_knn_path("fused", query, corpus, 128, metric)[:2] == ("fused", 0)


def test_cosine_tells_apart_rows_that_share_a_direction():
    query, corpus = (
        (torch.randn(rows, 64) + 20) * (torch.rand(rows, 1) + 0.01) for rows in (9, 30_000)
    )
    assert check_knn_path("fused", query.cuda(), corpus.cuda(), 10, "cosine")[:2] == ("fused", 0)


@pytest.mark.parametrize("same_group", [False, True])
@pytest.mark.parametrize("share", [0, 0.002, 0.5])
def test_masks_and_groups(metric, share, same_group):
    query, corpus = torch.randn(40, 24).cuda(), torch.randn(4001, 24).cuda()
    options = {
        "query_mask": torch.rand(40).cuda() < 0.8,
        "corpus_mask": torch.rand(4001).cuda() < share,
        "query_group": torch.arange(40).cuda() % 5 - 1,
        "corpus_group": torch.arange(4001).cuda() % 5 - 1,
    }
    record = check_knn_path("fused", query, corpus, 10, metric, same_group=same_group, **options)
    assert record[:2] == ("fused", 0)


def test_a_graph_and_a_radius():
    x = torch.randn(200, 20).cuda()
    assert check_path("fused", torch_knn.knn_graph, x, 5, "cosine").path == "fused"
    assert check_path("fused", torch_knn.radius, x[:9], x, 4.5, 100).path == "fused"


def test_the_corpus_is_not_copied(metric):
    corpus = torch.randn(200_000, 768, dtype=torch.bfloat16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert check_knn_path("auto", corpus[:100], corpus, 10, metric)[:2] == ("fused", 0)
    assert torch.cuda.max_memory_allocated() - before < corpus.nbytes / 10
