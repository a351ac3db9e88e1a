"""Which path each card takes. Only the last tests need a GPU."""

import itertools

import devices
import pytest
import torch

import torch_knn
from torch_knn import diagnostics
from torch_knn.diagnostics import planned_path

FILTERS = {"T4": None, "H100": "wgmma"}
FILTERS |= dict.fromkeys(["A100", "RTX 4090", "B200", "RTX 5090"], "mma")
SHAPES = list(
    itertools.product([1, 7, 300, 10**4, 10**6], [50, 10**4, 10**7], [3, 8, 128], [1, 40, 3000])
)


@pytest.fixture(params=FILTERS)
def card(request):
    return request.param


@pytest.mark.parametrize(
    ("shape", "with_filter", "without"),
    [
        ((10**4, 10**6, 128, 10), "int8", "direct"),
        ((10**4, 10**6, 32, 10), "filter", "direct"),
        ((10**4, 10**6, 1024, 10, "hamming"), "filter", "direct"),
        ((8, 10**6, 768, 10), "fused", "matrix"),
        ((10**4, 500, 100, 1), "nearest", "matrix"),
        ((10**4, 10**6, 768, 100, "cosine"), "filter", "matrix"),
        ((10**6, 10**6, 128, 15), "skip", "direct"),
        ((10**6, 10**6, 128, 15, "inner_product"), "int8", "direct"),
        ((4096, 4096, 64, 8), "filter", "matrix"),
        ((1, 10**6, 128, 10), "stream", "stream"),
        ((50, 900, 300, 5), "matrix", "matrix"),
        ((5000, 3000, 300, 1000), "matrix", "matrix"),
        ((10**4, 10**6, 128, 10, "manhattan"), "direct", "direct"),
        ((10**4, 10**6, 128, 10, "euclidean", torch.float64), "int8", "direct"),
        ((10**6, 10**6, 3, 16), "spatial", "spatial"),
        ((1024, 1024, 3, 16), "sweep", "sweep"),
        ((8192, 8192, 3, 16), "sweep", "spatial"),
    ],
)
def test_usual_searches(card, shape, with_filter, without):
    expected = {"filter": FILTERS[card]}.get(with_filter, with_filter) if FILTERS[card] else without
    assert planned_path(card, *shape) == expected


@pytest.mark.parametrize("forced", ["auto", "filter", "mma", "wgmma"])
def test_no_card_is_given_instructions_that_it_lacks(card, forced):
    with diagnostics.force_path(forced):
        taken = {planned_path(card, *shape) for shape in SHAPES} & {"mma", "wgmma"}
    own = FILTERS[card]
    expected = {"mma": own and "mma", "wgmma": own == "wgmma" and own}.get(forced, own)
    assert taken == ({expected} if expected else set())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("P100", 1, 1, 1, 1), "card must be one of"), (("T4", 1, 0, 1, 1), "must be from 1")],
)
def test_bad_plans_are_refused(arguments, message):
    with pytest.raises(RuntimeError, match=message):
        planned_path(*arguments)


@pytest.mark.cuda
@pytest.mark.parametrize("pose", devices.POSES)
def test_a_posing_gpu_follows_that_cards_plan(pose):
    if devices.capability() < devices.POSES[pose]:
        pytest.skip("this GPU is older")
    x = torch.randn(30_000, 64, device="cuda")
    for count, width in itertools.product([2, 100, 5000], [3, 64]):
        query, corpus = x[:count, :width], x[:, :width]
        expected = torch_knn.knn(query, corpus, 10)
        with devices.posing_as(pose), diagnostics.force_path("auto"):
            found = torch_knn.knn(query, corpus, 10)
            planned = planned_path(pose, count, len(x), width, 10)
        assert diagnostics.last_search().path == planned
        assert all(map(torch.equal, found, expected))


@pytest.mark.cuda
@pytest.mark.parametrize(("pose", "path"), [("T4", "mma"), ("T4", "skip"), ("A100", "wgmma")])
def test_a_forced_path_that_the_gpu_lacks_is_refused(pose, path):
    x = torch.randn(500, 64, device="cuda")
    with (
        devices.posing_as(pose),
        diagnostics.force_path(path),
        pytest.raises(RuntimeError, match="lacks the forced"),
    ):
        torch_knn.knn_graph(x, 3)
