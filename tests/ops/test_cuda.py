"""What only a GPU can get wrong."""

import math

import pytest
import torch
from devices import capability, cuda_paths
from oracle import (
    BINARY_METRICS,
    METRICS,
    all_pairs,
    assert_same,
    check_graph,
    check_knn,
    full_sort,
)

import torch_knn
from torch_knn import diagnostics

pytestmark = pytest.mark.cuda


def randn(*shape):
    return torch.randn(*shape, device="cuda")


@pytest.fixture(params=["mma", "filter"])
def on_filter(request):
    if capability() < (8, 0):
        pytest.skip("needs sm_80")
    with diagnostics.force_path(request.param):
        yield


def test_large_searches_choose_tensor_cores():
    expected = "wgmma" if capability() == (9, 0) else "mma" if capability() >= (8, 0) else "matrix"
    with diagnostics.force_path("auto"):
        torch_knn.knn_graph(randn(4096, 64), 8)
        assert diagnostics.last_search() == (expected, 0, 0)
        torch_knn.knn_graph(randn(4096, 64).double(), 8)
        assert diagnostics.last_search() == (expected, 0, 0)


@pytest.mark.parametrize(
    ("n", "m", "d", "k", "metric", "expected"),
    [
        (50, 900, 300, 5, "euclidean", "matrix"),
        (5000, 3000, 300, 1000, "euclidean", "matrix"),
        (5000, 300_000, 3, 1500, "manhattan", "spatial"),
        (5000, 100_000, 3, 1500, "manhattan", "matrix"),
        (20_000, 60_000, 12, 5, "manhattan", "direct"),
    ],
)
def test_the_shape_chooses_among_the_other_paths(n, m, d, k, metric, expected):
    query, corpus = randn(n, d), randn(m, d)
    with diagnostics.force_path("auto"):
        found = torch_knn.knn(query, corpus, k, metric)
    assert diagnostics.last_search().path == expected
    assert_same([part[:9] for part in found], full_sort(all_pairs(query[:9], corpus, metric), k))


@pytest.mark.usefixtures("on_filter")
@pytest.mark.parametrize(
    "kind", ["plain", "offset", "outlier", "sorted", "masked", "groups", "nan"]
)
@pytest.mark.parametrize("width", [20, 128, 200, 300])
@pytest.mark.parametrize("largest", [False, True])
def test_the_filter_serves_ordinary_data_itself(metric, kind, width, largest):
    """The direct search would give the right answer too, and so hide a broken filter."""
    query, corpus, options = randn(300, width), randn(60_000, width), {"largest": largest}
    if kind == "offset":
        query, corpus = query + 100 * (metric != "inner_product"), corpus + 100
    elif kind == "outlier":
        corpus[0] *= 1e6
    elif kind == "sorted":
        corpus = corpus[(corpus[:, 0].mul_(10)).argsort()]
    elif kind == "masked":
        options["corpus_mask"] = torch.arange(60_000, device="cuda") % 2 == 1
        corpus[::2] = 1e9
    elif kind == "groups":
        groups = torch.arange(60_000, device="cuda") % 50
        options |= {"query_group": groups[:300], "corpus_group": groups, "same_group": True}
    elif kind == "nan":
        corpus[::3, 1] = math.nan
    check_knn(query, corpus, 10, metric, **options)
    assert diagnostics.last_search().path != "direct"
    assert diagnostics.last_search().redone_queries == 0


@pytest.mark.usefixtures("on_filter")
@pytest.mark.parametrize("rows", [2000, 100_000], ids=["over-budget", "overflowing"])
def test_a_few_queries_with_too_many_ties_are_redone(rows):
    corpus = randn(2, rows, 24)
    corpus[:, ::2] = 0.1
    query = randn(2, 300, 24) + 50 * (torch.arange(300, device="cuda") % 30 != 0)[:, None]
    query[:, ::30] = 0.1
    check_knn(query, corpus, 10)
    assert diagnostics.last_search().redone_queries == 20


@pytest.mark.usefixtures("on_filter")
def test_many_chunks_of_queries_stay_within_the_memory_limit():
    x, k = randn(300_000, 32), 20
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = torch_knn.knn(x, x, k)
    outputs = len(x) * k * 16
    assert torch.cuda.max_memory_allocated() - before <= outputs + 2 * x.nbytes + 2**30
    assert_same([part[::997] for part in found], full_sort(all_pairs(x[::997], x, "euclidean"), k))


@pytest.mark.parametrize(
    ("n", "m", "k", "dtype"),
    [(200, 200_000, 1025, torch.float64), (8, 50_000_000, 65, torch.float32)],
)
def test_searches_without_a_filter_stay_within_the_memory_limit(n, m, k, dtype):
    query, corpus = randn(n, 1).to(dtype), randn(m, 1).to(dtype)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = torch_knn.knn(query, corpus, k, "manhattan")
    assert torch.cuda.max_memory_allocated() - before <= 2 * corpus.nbytes + 2**30
    assert torch.equal(found.distances[0], (query[0] - corpus[:, 0]).abs().topk(k, 0, False).values)


@pytest.mark.parametrize("create_graph", [False, True])
def test_backward_keeps_no_row_for_each_pair(metric, create_graph):
    x = randn(4000, 256).requires_grad_()
    loss = torch_knn.knn_graph(x, 64, metric).distances.sum()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(loss, x, create_graph=create_graph)
    assert torch.cuda.max_memory_allocated() - before < 4 * x.nbytes


def test_broadcast_inputs_are_not_copied():
    query, corpus = randn(64, 1, 32, 64), randn(2, 100_000, 64)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch_knn.knn(query, corpus, 2)
    assert torch.cuda.max_memory_allocated() - before < 2 * corpus.nbytes + 2**30


def training_step(x, ptr, metric):
    found = torch_knn.knn_graph(x, 6, metric, ptr=ptr)
    weights = torch_knn.neighbor_weights(found.distances, torch.ones((), device="cuda"))
    loss = (weights * torch_knn.gather_neighbors(x[:, 0], found.indices)).sum()
    return found.indices, torch.autograd.grad(loss, x)[0]


@pytest.mark.parametrize("rows", [100, 5000])
@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("in_order", [False, True])
def test_graph_replay(metric, rows, ragged, in_order, request):
    if in_order:
        request.getfixturevalue("deterministic")
    x = randn(rows, 32).requires_grad_()
    ptr = torch.tensor([0, rows // 2, rows], device="cuda") if ragged else None
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = training_step(x, ptr, metric)
    for duplicates in (0, rows // 2):
        x.detach().normal_()[:duplicates] = 0
        if ragged:
            ptr[1] -= 7
        graph.replay()
        expected = training_step(x.detach().requires_grad_(), ptr, metric)
        torch.testing.assert_close(captured, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("ragged", [False, True])
def test_nothing_waits_for_the_device(metric, ragged):
    x, temperature = randn(3000, 32).requires_grad_(), torch.tensor(0.5)
    ptr = torch.tensor([0, 1000, 3000], device="cuda") if ragged else None
    torch.cuda.set_sync_debug_mode("error")
    try:
        indices = torch_knn.knn_graph(x, 6, metric, ptr=ptr).indices
        distances = torch_knn.neighbor_distance(x, x, indices, metric)
        weights = torch_knn.neighbor_weights(distances, temperature)
        loss = (weights * torch_knn.gather_neighbors(x[:, 0], indices)).sum()
        (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
        (second,) = torch.autograd.grad(gradient.square().sum(), x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert second.isfinite().all()


@pytest.mark.usefixtures("on_filter")
@pytest.mark.parametrize("k", [400, 520, 700, 4096])
def test_a_large_share_of_the_corpus_is_not_searched_twice(k):
    check_knn(randn(20, 24), randn(4096, 24), k)
    assert diagnostics.last_search().redone_queries == 0


@pytest.mark.usefixtures("on_filter")
@pytest.mark.parametrize("kind", ["plain", "ties", "ascending", "descending"])
@pytest.mark.parametrize(("width", "k"), [(1500, 5), (12, 129), (70, 500), (33, 2048)])
@pytest.mark.parametrize("largest", [False, True])
def test_thread_blocks_decide_many_neighbours_and_wide_rows(metric, kind, width, k, largest):
    query, corpus = randn(9, width), randn(70_000 if k > 5 else 5000, width)
    if kind == "ties":
        query, corpus = query.round(), corpus.round()
    elif kind != "plain":
        corpus = corpus[(corpus - query[0]).norm(dim=1).argsort(descending=kind == "descending")]
    check_knn(query, corpus, k, metric, largest=largest)
    assert diagnostics.last_search().redone_queries == 0


@pytest.mark.parametrize("width", [17, 259])
@pytest.mark.parametrize("path", ["direct", "matrix"])
def test_rows_that_are_padded_for_tiles_keep_their_distances(real_metric, width, path):
    x = randn(4100 if width == 17 else 1100, width)
    with diagnostics.force_path(path):
        check_graph(x, 40, real_metric)


def test_a_matrix_of_many_runs_of_queries():
    query, corpus = randn(3, 71, 2), randn(3, 600_000, 2)
    with diagnostics.force_path("matrix"):
        found = torch_knn.knn(query, corpus, 50)
    with diagnostics.force_path("spatial"):
        assert_same(found, torch_knn.knn(query, corpus, 50))


def test_a_side_stream():
    source = randn(5000, 32)
    expected = training_step(source.clone().requires_grad_(), None, "euclidean")
    x, stream = torch.zeros_like(source), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # Work on any other stream would see zeros.
        torch.cuda._sleep(200_000_000)
        got = training_step(x.copy_(source).requires_grad_(), None, "euclidean")
    stream.synchronize()
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def test_a_device_other_than_the_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    check_graph(torch.randn(3000, 32, device="cuda:1"), 5)
    assert torch.cuda.current_device() == 0


@pytest.mark.sanitizer
@pytest.mark.parametrize("width", [5, 144, 275])
@pytest.mark.parametrize("name", ["euclidean", "cosine", "inner_product"])
@pytest.mark.parametrize("path", ["direct", "float64", "matrix", "mma", "filter"])
def test_every_kernel(path, name, width, request):
    if path in ("mma", "filter") and capability() < (8, 0):
        pytest.skip("needs sm_80")
    dtype = torch.float64 if path == "float64" else torch.float32
    query, corpus = (randn(rows, width).to(dtype) for rows in (11, 1100))
    query[0], query[1], corpus[0], corpus[1] = 0, 1e9, math.nan, 1e9
    groups = torch.arange(1100, device="cuda") % 3
    matrix = all_pairs(query, corpus, name)
    inputs = query.requires_grad_(), corpus.requires_grad_()
    for k, options in (
        (4, {}),
        (300, {}),
        (70, {"query_group": groups[:11], "corpus_group": groups}),
    ):
        with diagnostics.force_path("direct" if path == "float64" else path):
            found = torch_knn.knn(*inputs, k, name, **options)
        assert_same(found, full_sort(matrix, k, **options))
    scattered = torch.autograd.grad(found.distances[2:].sum(), inputs, retain_graph=True)
    request.getfixturevalue("deterministic")
    in_order = torch.autograd.grad(found.distances[2:].sum(), inputs)
    torch.testing.assert_close(scattered, in_order, rtol=1e-4, atol=1e-4)


@pytest.mark.sanitizer
def test_the_matrix_kernel_for_tiles():
    with diagnostics.force_path("matrix"):
        check_knn(randn(2, 21, 19), randn(2, 2100, 19), 40)


@pytest.mark.sanitizer
@pytest.mark.parametrize("name", [*METRICS, *BINARY_METRICS])
@pytest.mark.parametrize(("width", "k"), [(9, 3), (130, 30)])
@pytest.mark.parametrize("path", ["auto", "direct"])
def test_a_few_queries_stream(name, width, k, path):
    query, corpus = (
        rows > 0 if name in BINARY_METRICS else rows
        for rows in (randn(2, width), randn(9001, width))
    )
    with diagnostics.force_path(path):
        check_knn(query, corpus, k, name)
    assert diagnostics.last_search().path == ("stream" if path == "auto" else path)


def test_the_other_operators_replay_in_a_graph():
    x, cloud = randn(2, 2200, 64).requires_grad_(), randn(20_000, 3)

    def step():
        matrix = torch_knn.pairwise_distance(x, x[0])
        parts = torch_knn.select_k(matrix, 5), torch_knn.select_k(matrix, 2100, largest=True)
        merged = torch_knn.merge_neighbors(*map(list, zip(*parts, strict=True)), 9)
        return [
            torch.autograd.grad(merged.distances.sum(), x)[0],
            *torch_knn.radius_graph(cloud, 0.1, 8),
            torch_knn.knn(cloud[:1], cloud, 3, "correlation").indices,
            torch_knn.knn(cloud[:90], cloud, 300).indices,
            torch_knn.farthest_points(cloud, 9, seed=0),
        ]

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = [part.detach() for part in step()]
    x.detach().normal_()
    cloud.normal_()
    graph.replay()
    torch.testing.assert_close(captured, step())


@pytest.mark.parametrize("width", [3, 37, 300])
@pytest.mark.parametrize("case", ["plain", "largest", "labels", "ragged"])
@pytest.mark.parametrize("path", ["mma", "wgmma"])
def test_the_nearest_row_of_many_queries(path, metric, width, case):
    if path not in cuda_paths():
        pytest.skip("this GPU lacks the path")
    query, corpus = (torch.randn(count, width, device="cuda") for count in (40_000, 3000))
    corpus[:500] = corpus[500:1000]
    corpus[1000:1500] = corpus[1500:2000] * (1 + 1e-6)
    corpus[7], corpus[8], query[5], query[6] = torch.nan, 1e30, torch.nan, 1e30
    query[100:3100] = corpus
    options = {
        "plain": {},
        "largest": {"largest": True},
        "labels": {
            "query_mask": query[:, 0] < 1,
            "corpus_mask": corpus[:, 1] < 0,
            "query_group": torch.arange(40_000, device="cuda") % 7,
            "corpus_group": torch.arange(3000, device="cuda") % 5,
            "same_group": True,
        },
        "ragged": {
            "query_ptr": torch.tensor([0, 10, 500, 40_000], device="cuda"),
            "corpus_ptr": torch.tensor([0, 700, 700, 3000], device="cuda"),
        },
    }[case]
    found = {}
    for forced in (path, "direct"):
        with diagnostics.force_path(forced):
            found[forced] = torch_knn.knn(query, corpus, 1, metric, **options)
    torch.testing.assert_close(found[path], found["direct"], rtol=0, atol=0, equal_nan=True)
