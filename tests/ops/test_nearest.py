"""The search for one neighbour in one launch, held to the direct search."""

import pytest
import torch
from devices import capability, posing_as
from hard_rows import KINDS, check_knn_path, check_path

import torch_knn

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def _needs_tensor_cores():
    if capability() < (8, 0):
        pytest.skip("needs sm_80")


def check(query, corpus, *arguments, **options):
    assert check_knn_path("nearest", query, corpus, 1, *arguments, **options).path == "nearest"


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("queries", "rows", "width"), [(1, 1, 1), (129, 65, 16), (70, 700, 37), (20, 6500, 144)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_any_shape_and_dtype(metric, dtype, queries, rows, width):
    query, corpus = ((20 * torch.randn(count, width) + 128).cuda() for count in (queries, rows))
    check(query, corpus.to(dtype), metric)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scale", [1, 1e-18, 1e12])
@pytest.mark.parametrize("largest", [False, True])
def test_hard_rows(metric, kind, scale, largest):
    query, corpus = (scale * KINDS[kind](rows, 36).cuda() for rows in (140, 900))
    check(query, corpus, metric, largest=largest)


@pytest.mark.sanitizer
@pytest.mark.parametrize("panels", [[30, 31], [0, 16, 31], [1, 7, 8, 9, 20, 31]])
@pytest.mark.parametrize("noise", [0, 1e-6])
def test_near_ties_in_the_rows_of_one_thread(metric, panels, noise):
    """Rows 128 apart meet in a thread, which keeps three. So many queries leave one split."""
    query, corpus = torch.randn(13_000, 24), torch.randn(32, 128, 24)
    query[::50] = 3 * torch.randn(260, 24)
    corpus[panels] = query[:6400:50] * (1 + noise * torch.randn(len(panels), 128, 24))
    query += 0.1 * torch.randn(13_000, 24)
    check(query.cuda(), corpus.view(-1, 24).cuda(), metric)


@pytest.mark.sanitizer
@pytest.mark.parametrize("every", [3, 11, 100])
def test_zero_queries_tie_with_every_row(metric, every):
    query, corpus = torch.randn(300, 24).cuda(), torch.randn(380, 24).cuda()
    query[::every], corpus[0] = 0, torch.nan
    check(query, corpus, metric)


@pytest.mark.parametrize("share", [0, 0.004, 0.5])
def test_masks_in_a_broadcast_batch(metric, share):
    query, corpus = torch.randn(2, 1, 130, 24).cuda(), torch.randn(3, 520, 24).cuda()
    query_mask, corpus_mask = torch.rand(2, 1, 130) < 0.8, torch.rand(3, 520) < share
    check(query, corpus, metric, query_mask=query_mask.cuda(), corpus_mask=corpus_mask.cuda())


def test_near_ties_that_overflow_the_list_keep_the_masks(metric):
    query, corpus = (KINDS["clusters"](rows, 24).cuda() for rows in (200, 380))
    masks = {"query_mask": torch.rand(200) < 0.8, "corpus_mask": torch.rand(380) < 0.8}
    check(query, corpus, metric, **{name: mask.cuda() for name, mask in masks.items()})


def test_a_radius():
    query, corpus = torch.randn(50, 20).cuda(), torch.randn(300, 20).cuda()
    assert check_path("nearest", torch_knn.radius, query, corpus, 3.8, 1).path == "nearest"


@pytest.mark.parametrize("card", [None, "A100", "RTX 4090"])
def test_every_width_that_is_planned_fits_the_card(card):
    x = torch.randn(90, 400).cuda()
    with posing_as(card):
        paths = [
            check_knn_path("nearest", x[:9, :width], x[9:, :width], 1).path
            for width in range(16, 401, 16)
        ]
    assert paths[:9] == ["nearest"] * 9
    assert paths[-1] == "direct"
