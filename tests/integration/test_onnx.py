"""Exported models give the operators' results in onnxruntime, at sizes other than the example's."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hard_rows import KINDS
from onnx_models import Call, exported
from oracle import BINARY_METRICS, METRICS, P, assert_accurate, assert_same, full_sort
from torch.testing import assert_close

import torch_knn
from torch_knn._onnx.tracing import constant, is_exporting
from torch_knn.compat import pytorch3d, torch_cluster

pytestmark = [
    pytest.mark.torch_version,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]


def grid(*shape):
    """Distances between such rows are exact, and tie often."""
    return torch.randint(0, 3, shape).float()


def with_bad_rows(x):
    x[..., 1, 0], x[..., 2, -1] = math.nan, math.inf
    return x


def outliers(rows, width):
    """Within the scales for which the contract states an accuracy."""
    x = with_bad_rows(torch.randn(rows, width))
    x[3], x[4], x[5] = 1e8 * x[3], 1e-6 * x[4], 0
    return x


def timestamps(rows, width):
    x = 1e-3 * torch.randn(rows, width)
    x[:, 0] = 1.7e9 + 1e7 * (torch.arange(rows) % 3)
    return x


def assert_as_eager(run, function, *inputs, **tolerances):
    expected = torch.utils._pytree.tree_leaves(function(*inputs))
    assert_close(run(*inputs), expected, equal_nan=True, **tolerances)


@pytest.mark.parametrize(
    ("metric", "width", "dtype"),
    [(metric, 37, torch.float32) for metric in METRICS]
    + [("l2", 3, torch.float32), ("euclidean", 37, torch.float64)],
)
def test_searches_are_full_sorts_of_accurate_distances(exporter, metric, width, dtype):
    def measure(query, corpus, indices):
        return (
            torch_knn.pairwise_distance(query, corpus, metric, P),
            torch_knn.neighbor_distance(query, corpus, indices, metric, P),
            *torch.ops.torch_knn.knn(query, corpus, 7, metric, P),
        )

    examples = torch.randn(20, width, dtype=dtype).split([9, 11])
    run = exported(measure, (*examples, torch.randint(0, 11, (9, 4))), exporter, axes_of_indices)
    name = "euclidean" if metric == "l2" else metric
    for make in (KINDS | {"outliers": outliers, "timestamps": timestamps}).values():
        corpus = make(120, width).to(dtype)
        query = torch.cat([corpus[:15], make(15, width).to(dtype)])
        matrix, listed, *found = run(query, corpus, torch.arange(120).expand(30, -1))
        assert_accurate(matrix, query, corpus, name)
        assert_accurate(listed, query, corpus, name)
        assert_same(found, full_sort(matrix, 7, query=query))


def axes_of_indices(x):
    return [0] if x.is_floating_point() else [0, 1]


@pytest.mark.parametrize("metric", BINARY_METRICS)
def test_bool_rows(exporter, metric):
    def search(x):
        found = torch_knn.knn_graph(x, 5, metric)
        return found, torch_knn.neighbor_distance(x, x, found.indices, metric)

    run = exported(search, [grid(9, 20) > 1], exporter)
    rows = grid(60, 20) > 1
    rows[:2] = False
    assert_as_eager(run, search, rows)


@pytest.mark.parametrize("width", [3, 20])
def test_batches_broadcast_and_any_size_runs(exporter, width):
    def search(query, corpus):
        return torch_knn.knn(query, corpus, 6), torch_knn.knn(corpus, query, 2, largest=True)

    run = exported(search, (grid(2, 9, width), grid(11, width)), exporter)
    for items, n, m in [(3, 40, 70), (1, 1, 1), (2, 5, 4), (2, 0, 8), (2, 3, 0)]:
        assert_as_eager(run, search, grid(items, n, width), grid(m, width))
    assert_as_eager(run, search, with_bad_rows(grid(2, 5, width)), with_bad_rows(grid(7, width)))


def test_width_may_vary(exporter):
    def search(x):
        return torch_knn.knn_graph(x, 3), torch_knn.knn_graph(x, 3, "manhattan")

    run = exported(search, [grid(9, 20)], exporter, lambda _: [0, 1])
    for width in (2, 20, 70):
        assert_as_eager(run, search, grid(30, width))


@pytest.mark.parametrize("dtype", [torch.float16, torch.uint8])
def test_narrow_rows_give_float32(exporter, dtype):
    search = torch_knn.nn.KNNGraph(4)
    run = exported(search, [grid(9, 20).to(dtype)], exporter)
    assert_as_eager(run, search, (100 * grid(30, 20)).to(dtype))


def test_an_overflowing_distance_keeps_its_neighbour(exporter):
    def search(x):
        return torch_knn.knn_graph(x, 4, "sqeuclidean")

    run = exported(search, [grid(9, 2)], exporter)
    assert_as_eager(run, search, torch.tensor([[0.0, 0], [1e30, 0], [1, 0]]))


def test_offsets_masks_groups_and_radii(exporter):
    def search(x, ptr, mask, group):
        return (
            torch_knn.knn_graph(x, 5, ptr=ptr, mask=mask, group=group),
            torch_knn.knn_graph(x, 5, group=group, same_group=True, include_self=True),
            torch_knn.knn_graph(x, 5, "manhattan", method="auto"),
            torch_knn.radius_graph(x, 1.0, 5, ptr=ptr),
            torch_knn.radius(x + 1, x, 2.0, 5, "sqeuclidean", corpus_mask=mask),
        )

    def inputs(n, *offsets):
        return grid(n, 3), torch.tensor(offsets), torch.rand(n) > 0.2, torch.randint(-1, 3, (n,))

    run = exported(search, inputs(9, 0, 4, 9), exporter)
    for given in (inputs(50, 0, 3, 3, 30, 50), inputs(50, 2, 40)):
        with_bad_rows(given[0])
        assert_as_eager(run, search, *given)


def test_selecting_and_merging(exporter):
    def select(values, lengths):
        left = torch_knn.select_k(values, 4, exclude_diagonal=True, lengths=lengths)
        right = torch_knn.select_k(values + 1, 3)
        parts = [right.distances, left.distances], [right.indices + 100, left.indices]
        return left, torch_knn.select_k(values, 4, True), torch_knn.merge_neighbors(*parts, 5)

    run = exported(select, (grid(9, 7), torch.full((9,), 5)), exporter, lambda x: range(x.dim()))
    values = with_bad_rows(grid(20, 12)).clamp_max(9)
    assert_as_eager(run, select, values, torch.randint(0, 13, (20,)))


def test_gathering(exporter):
    def use(values, indices, distances, labels):
        weights = torch_knn.neighbor_weights(distances, torch.tensor(0.5))
        return (
            weights,
            torch_knn.gather_neighbors(values, indices, 7.5),
            torch_knn.gather_neighbors(labels, indices, -1),
            torch_knn.gather_neighbors(labels > 2, indices),
            torch_knn.aggregate_neighbors(labels.float(), indices, weights),
            torch_knn.to_edge_index(indices, values.shape[1] if exporter == "dynamo" else None),
            [torch_knn.aggregate_neighbors(values, indices, None, r) for r in ("sum", "min")],
            [torch_knn.aggregate_neighbors(values, indices, weights, r) for r in ("mean", "max")],
        )

    def inputs(items, n, m):
        indices = torch.randint(-1, min(n, m), (items, n, 4))
        indices[:, 0] = -1
        distances = torch.rand(items, n, 4).masked_fill(indices < 0, math.inf)
        distances[0, 0] = math.nan
        return with_bad_rows(torch.randn(items, m, 5)), indices, distances, torch.arange(m) % 5

    run = exported(use, inputs(2, 6, 9), exporter)
    for sizes in [(3, 30, 12), (1, 1, 3)]:
        assert_as_eager(run, use, *inputs(*sizes))


def test_an_index_outside_the_corpus_gives_nan(exporter):
    def use(x, indices):
        return torch_knn.gather_neighbors(x, indices), torch_knn.neighbor_distance(x, x, indices)

    run = exported(use, (torch.randn(5, 2), torch.zeros(5, 3, dtype=torch.int32)), exporter)
    indices = torch.tensor([[1, 2, -1], [-2, 0, 99]], dtype=torch.int32)
    gathered, distances = run(torch.randn(2, 2), indices)
    is_bad = [[False, True, False], [True, False, True]]
    assert gathered.isnan().all(-1).tolist() == distances.isnan().tolist() == is_bad


def test_bad_offsets_and_lengths_give_nan(exporter):
    def use(x, ptr, lengths):
        return torch_knn.knn_graph(x, 2, ptr=ptr)[0], torch_knn.select_k(x, 2, lengths=lengths)[0]

    x, lengths = torch.randn(6, 3), torch.tensor([3, 4, 0, -1, 2, 1])
    run = exported(use, (x, torch.tensor([0, 3, 6]), lengths.clamp(0, 3)), exporter)
    for ptr in ([0, 4, 2, 6], [0, 3, 7], [-1, 6]):
        distances, selected = run(x, torch.tensor(ptr), lengths)
        assert distances.isnan().all()
        assert selected.isnan().all(1).nonzero().flatten().tolist() == [1, 3]


def test_drop_ins_and_empty_results(exporter):
    def search(x):
        nearest = pytorch3d.knn_points(x[None], x[None] + 1, K=6)
        return torch_cluster.knn_graph(x, 6), nearest[:2], torch_knn.knn_graph(x, 0)

    run = exported(search, [grid(4, 3)], exporter)
    for rows in (20, 3, 0):
        assert_as_eager(run, search, grid(rows, 3))


def test_constants_keep_all_their_digits(exporter):
    values = [0.0, 0.1, -1 / 3, 1e-300, torch.finfo(torch.float64).max]
    x = torch.ones(2, dtype=torch.float64)
    run = exported(lambda x: [x * constant(value, x) for value in values], [x], exporter)
    assert [result[0].item() for result in run(x)] == values


def test_an_exported_program():
    def use(x):
        found = torch_knn.radius_graph(x, 1.1, 3, "minkowski", P)
        return found, torch_knn.gather_neighbors(x, found.indices, 0.1)

    x = torch.rand(9, 3, dtype=torch.float64)
    program = torch.onnx.export(torch.export.export(Call(use), (x,)), verbose=False)
    assert_as_eager(lambda x: list(program(x)), use, x)


def test_other_threads_keep_the_real_operators(exporter):
    seen = set()

    def search(x):
        with ThreadPoolExecutor() as pool:
            seen.add((is_exporting(), pool.submit(is_exporting).result()))
        return torch_knn.knn_graph(x, 2)

    exported(search, [grid(9, 3)], exporter)
    assert seen == {(True, False)}


def searching_an_index(x):
    index = torch_knn.IVFIndex.build(x)
    return lambda x: index.search(x, 3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (searching_an_index, "cannot export ivf_search to ONNX"),
        (lambda _: lambda x: torch_knn.farthest_points(x, 3), "cannot export farthest_points"),
        (lambda _: lambda x: torch_cluster.radius_graph(x, 1.0), "drop-ins radius and radius_"),
        (lambda _: lambda x: torch_cluster.nearest(x, x), "drop-ins nearest and fps"),
        (lambda _: lambda x: pytorch3d.ball_query(x[None], x[None])[0], "export ball_query"),
        (lambda _: lambda x: torch_knn.kmeans(x, 3), "cannot export kmeans"),
        (lambda _: lambda x: torch_knn.knn_graph(x, 3, method="ivf"), "knn_graph with method"),
        (lambda _: lambda x: torch_knn.select_k(x.char(), 3), "select_k of integers"),
        (lambda _: lambda x: torch_knn.knn(x, x, 3, "nearest"), "metric must be"),
    ],
)
def test_what_cannot_be_exported_names_itself(exporter, make, message):
    x = torch.randn(20, 4)
    with pytest.raises(RuntimeError, match=message):
        exported(make(x), [x], exporter)
    assert torch_knn.knn_graph(x, 3).indices.min() >= 0
