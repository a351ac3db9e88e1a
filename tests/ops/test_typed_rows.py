"""Narrow dtypes are read as they are stored, and give the bits of their float32 copies."""

import contextlib
import itertools

import pytest
import torch
from devices import on_cuda

import torch_knn
from torch_knn import diagnostics

HALVES = [torch.float16, torch.bfloat16]
NARROW = [*HALVES, torch.int8, torch.uint8]
# Each on both sides, and on either side of another.
PAIRS = [(dtype, dtype) for dtype in NARROW]
PAIRS += itertools.pairwise([torch.float32, *NARROW, torch.float32])


def make_rows(count, width, dtype, device, shift=0):
    """`shift` moves them off the start of their memory, and so off any alignment."""
    values = 40 * torch.randn(count * width + shift, device=device)
    if not dtype.is_floating_point:
        values = values.clamp(-128, 127) + 128 * (dtype == torch.uint8)
    rows = values.to(dtype)[shift:].view(count, width)
    rows[1], rows[2] = rows[0], 0
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        for row, value in enumerate([torch.nan, torch.inf, limits.max, limits.tiny / 8], start=3):
            rows[row, -1] = value
    return rows


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def sides(width, device):
    for (first, second), shift in zip(PAIRS, itertools.cycle([0, 0, 1])):
        yield make_rows(130, width, first, device), make_rows(400, width, second, device, shift)


@pytest.mark.parametrize("width", [1, 12, 37, 64, 300])
def test_searches(backend, real_metric, width):
    for query, corpus in sides(width, backend):
        found = torch_knn.knn(query, corpus, 7, real_metric, 3)
        assert_same_bits(found, torch_knn.knn(query.float(), corpus.float(), 7, real_metric, 3))


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize(
    ("device", "path", "width", "k"),
    [
        ("cpu", "spatial", 3, 5),
        ("cpu", "filter", 40, 5),
        on_cuda("cuda", "spatial", 3, 5),
        on_cuda("cuda", "sweep", 6, 5),
        on_cuda("cuda", "filter", 40, 200),
        on_cuda("cuda", "matrix", 130, 5),
    ],
)
def test_graphs(device, path, width, k, dtype):
    x = make_rows(3000, width, dtype, device)
    with diagnostics.force_path(path):
        assert_same_bits(torch_knn.knn_graph(x, k), torch_knn.knn_graph(x.float(), k))


@pytest.mark.cuda
@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_the_nearest_row_of_many_queries(first, second, metric):
    query, corpus = make_rows(40_000, 40, first, "cuda"), make_rows(900, 40, second, "cuda")
    with diagnostics.force_path("filter"):
        found = torch_knn.knn(query, corpus, 1, metric)
        assert_same_bits(found, torch_knn.knn(query.float(), corpus.float(), 1, metric))


@pytest.mark.parametrize("path", ["direct", "filter"])
@pytest.mark.parametrize("width", [3, 37, 64])
def test_distances(device, real_metric, width, path):
    indices = torch.randint(-1, 400, (130, 9), device=device)
    for query, corpus in sides(width, device):
        with diagnostics.force_path(path):
            results = [
                (
                    torch_knn.pairwise_distance(x, y, real_metric, 3),
                    torch_knn.neighbor_distance(x, y, indices, real_metric, 3),
                )
                for x, y in ((query, corpus), (query.float(), corpus.float()))
            ]
        assert_same_bits(*results)


@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_value_is_read_exactly(device, dtype):
    values = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    for width in (1, 8):
        rows, axes = values.view(-1, width), torch.eye(width, device=device)
        found = torch_knn.pairwise_distance(rows, axes, "inner_product")
        assert_same_bits(found, torch_knn.pairwise_distance(rows.float(), axes, "inner_product"))


def test_rows_that_share_memory_but_not_a_dtype_are_two_sides(device):
    x = torch.randint(256, (600, 64), dtype=torch.uint8, device=device)
    y = x.view(torch.int8)
    with diagnostics.force_path("filter"):
        for call in (torch_knn.pairwise_distance, lambda a, b: torch_knn.knn(a, b, 4)):
            assert_same_bits(call(x, y), call(x.float(), y.float()))


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("is_pairwise", [False, True])
@pytest.mark.parametrize("width", [3, 37, 64])
def test_gradients(device, real_metric, width, is_pairwise):
    def gradients(inputs, convert):
        leaves = [rows.clone().requires_grad_(rows.is_floating_point()) for rows in inputs]
        x, y = map(convert, leaves)
        if is_pairwise:
            distances = torch_knn.pairwise_distance(x, y, real_metric, 3)
        else:
            distances = torch_knn.knn(x, y, 5, real_metric, 3).distances
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        return torch.autograd.grad(distances, wanted, torch.ones_like(distances))

    for inputs in sides(width, device):
        if any(rows.is_floating_point() for rows in inputs):
            found = gradients(inputs, lambda rows: rows)
            assert_same_bits(found, gradients(inputs, torch.Tensor.float))


@pytest.mark.torch_version
@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("other", [torch.bfloat16, torch.int8])
def test_higher_orders_and_forward_mode(device, metric, other):
    query = torch.randn(20, 8, device=device).half()
    corpus = (3 * torch.randn(50, 8, device=device)).to(other)
    step = torch.randn_like(query)
    results = []
    for convert in (lambda rows: rows, torch.Tensor.float):

        def loss(x, convert=convert):
            return torch_knn.knn(convert(x), convert(corpus), 3, metric).distances.sum()

        leaf = query.clone().requires_grad_()
        (first,) = torch.autograd.grad(loss(leaf), leaf, create_graph=True)
        (second,) = torch.autograd.grad(first, leaf, step, materialize_grads=True)
        results.append((second, torch.func.jvp(loss, (query,), (step,))[1]))
    assert_same_bits(*results)


def finite_rows(count, width, dtype, device):
    return make_rows(count + 7, width, dtype, device)[7:]


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("width", [3, 37])
def test_clusters_samples_and_approximate_graphs(device, dtype, width):
    x = finite_rows(1500, width, dtype, device)
    calls = [
        lambda rows: torch_knn.kmeans(rows, 20, 6),
        lambda rows: torch_knn.kmeans(rows.view(3, -1, width), 7, 6, "cosine"),
        lambda rows: torch_knn.farthest_points(rows, 40, seed=1),
        *(
            lambda rows, method=method: torch_knn.knn_graph(rows, 5, method=method)
            for method in ("auto", "ivf", "nndescent")
        ),
    ]
    for call in calls:
        assert_same_bits(call(x), call(x.float()))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_row_that_is_not_finite_is_still_named(device, dtype, value):
    x = torch.full((300, 9), 6e4, dtype=dtype, device=device)
    assert torch_knn.kmeans(x, 1).inertia == 0
    x[211, 4] = value
    with pytest.raises(RuntimeError, match="NaN or infinity in row 211"):
        torch_knn.kmeans(x, 2)
    assert 211 not in torch_knn.farthest_points(x, 300)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("kind", [torch_knn.IVFIndex, torch_knn.GraphIndex])
@pytest.mark.parametrize("path", ["auto", "filter"])
def test_the_corpus_of_an_index(device, dtype, kind, path):
    corpus, query = finite_rows(2000, 36, dtype, device), finite_rows(200, 36, dtype, device)
    index = kind.build(corpus, metric="cosine")
    for mask in (None, torch.rand(2000, device=device) < 0.02):
        with diagnostics.force_path(path):
            results = [
                index.search(query, 5, corpus=rows, corpus_mask=mask)
                for rows in (corpus, corpus.float())
            ]
        assert_same_bits(*results)


@pytest.mark.parametrize("dtype", [torch.float32, *NARROW])
def test_a_corpus_from_inference_mode_passes_gradients_to_the_query(device, dtype):
    with torch.inference_mode():
        bank = finite_rows(50, 8, dtype, device)
    query = torch.randn(4, 8, device=device, requires_grad=True)
    gradients = [
        torch.autograd.grad(torch_knn.knn(query, rows, 3).distances.sum(), query)
        for rows in (bank, bank.clone())
    ]
    assert_same_bits(*gradients)


@contextlib.contextmanager
def allocating_less_than(size, device):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        yield
    field = "self_cpu_memory_usage" if device == "cpu" else "self_device_memory_usage"
    assert 0 < max(getattr(event, field) for event in profile.events()) < size


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("name", ["euclidean", "cosine", "manhattan"])
def test_no_float32_copy_is_made(device, dtype, name):
    corpus = make_rows(20_000, 256, dtype, device)
    query = torch.randn(3, 256, device=device, requires_grad=True)
    with allocating_less_than(corpus.numel(), device):
        torch_knn.knn(query, corpus, 5, name).distances.sum().backward()
        torch_knn.pairwise_distance(query, corpus, name)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8])
def test_nor_by_clustering_sampling_or_an_index(device, dtype):
    x = finite_rows(8000, 256, dtype, device)
    index = torch_knn.IVFIndex.build(x, n_lists=8)
    # A GPU packs rows for its filter, in 2 bytes a value.
    with allocating_less_than(3 * x.numel(), device):
        torch_knn.kmeans(x, 4, 2)
        torch_knn.farthest_points(x, 4)
        index.search(x[:3], 5, corpus=x)
