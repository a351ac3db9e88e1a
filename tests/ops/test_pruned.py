"""The pruned matrix search, held to the direct search."""

import pytest
import torch
from devices import cuda_paths, posing_as
from hard_rows import KINDS, check_knn_path, check_path

import torch_knn

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def _needs_much_shared_memory():
    if "pruned" not in cuda_paths():
        pytest.skip("needs 227 KiB of shared memory")


def check(*arguments, **options):
    assert check_knn_path("pruned", *arguments, **options).path == "pruned"


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("queries", "rows", "width", "k"),
    [(1, 1, 20, 3), (65, 129, 256, 40), (300, 700, 259, 1), (20, 4500, 520, 2100)],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_shape(metric, dtype, queries, rows, width, k):
    query, corpus = (torch.randn(count, width).cuda() for count in (queries, rows))
    check(query.to(dtype), corpus, k, metric)
    check(query, corpus.to(dtype), k, metric)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scale", [1, 1e-18, 1e12])
@pytest.mark.parametrize("largest", [False, True])
def test_hard_rows(metric, kind, scale, largest):
    query, corpus = (scale * KINDS[kind](rows, 36).cuda() for rows in (70, 900))
    check(query, corpus, 90, metric, largest=largest)


@pytest.mark.parametrize("share", [0, 0.05, 0.7])
def test_a_masked_graph(metric, share):
    x, mask = KINDS["outliers"](600, 24).cuda(), (torch.rand(600) < share).cuda()
    assert check_path("pruned", torch_knn.knn_graph, x, 50, metric, mask=mask).path == "pruned"


def test_several_chunks_of_a_batch_that_shares_its_corpus():
    check(torch.randn(2, 700, 20).cuda(), torch.randn(200_000, 20).cuda(), 40)


def test_a_card_with_less_shared_memory_goes_another_way():
    x = torch.randn(300, 24).cuda()
    with posing_as("A100"):
        assert check_knn_path("pruned", x, x, 50).path == "direct"
