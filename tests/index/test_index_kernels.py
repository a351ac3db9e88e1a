"""Reaches every CUDA kernel of the indexes and graphs, in few enough launches for a sanitizer."""

import copy

import pytest
import torch
from devices import cuda_paths
from index_oracle import STORAGES, clustered
from oracle import assert_same

import torch_knn
from torch_knn import GraphIndex, IVFIndex, diagnostics, recall

pytestmark = [pytest.mark.cuda, pytest.mark.sanitizer]

SHAPES = [("euclidean", 72), ("cosine", 37), ("inner_product", 16), ("sqeuclidean", 3)]


def on_gpu(index):
    return copy.deepcopy(index).cuda()


def to_gpu(options):
    return {name: value.cuda() for name, value in options.items()}


def fill_with_noise(tensor):
    tensor.copy_(torch.randint_like(tensor, -(2**31), 2**31 - 1) >> torch.randint_like(tensor, 31))


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(("metric", "width"), SHAPES)
def test_searches_of_lists(storage, metric, width):
    rows, labels = clustered(500, width, "cpu"), torch.arange(500) % 7
    index = IVFIndex.build(rows, 3, metric, storage)
    index.remove(torch.arange(20))
    twin, query = on_gpu(index), rows[:110]
    rules = {"corpus_mask": labels > 0, "query_group": labels[:110], "corpus_group": labels}
    for k, options in ((5, {}), (40, rules), (150, {})):
        with diagnostics.force_path("filter"):
            found = twin.search(query.cuda(), k, 3, **to_gpu(options))
        assert recall(found, index.search(query, k, 3, **options)) > 0.99
    for k in (5, 40, 150):
        with diagnostics.force_path("direct"):
            assert_same(twin.search(query[:3].cuda(), k, 3), [part[:3, :k] for part in found])


def test_a_huge_list_and_tensors_of_noise():
    rows = clustered(10_100, 8, "cpu")
    index = IVFIndex.build(rows[:100], 100, "cosine", "float16")
    index.add(rows[0] + rows[100:] / 20)
    for part in (None, 3, 4, 5, 6):
        twin = on_gpu(index)
        if part is not None:
            fill_with_noise(twin.tensors()[part])
        results = []
        for path in ("filter", "direct"):
            with diagnostics.force_path(path):
                results.append(twin.search(rows[:2].cuda().requires_grad_(), 4, 2))
        if part is None:
            assert_same(*results)


@pytest.mark.parametrize("storage", STORAGES)
def test_building_and_editing_lists(storage):
    rows, ids = clustered(900, 20, "cuda"), torch.arange(900, device="cuda")
    index = IVFIndex.build(rows[:600], 4, "cosine", storage)
    index.add(rows[600:700])
    index.add(rows[:1].expand(120, 20), ids[:120])
    assert index.remove(ids[100:]) == 600
    assert (len(index), index.reconstruct(ids[:100]).unique(dim=0).shape) == (100, (1, 20))


@pytest.mark.parametrize(("path", "width"), [("filter", 8), ("filter", 300), ("mma", 40)])
def test_kmeans(path, width):
    if path == "mma" and path not in cuda_paths():
        pytest.skip("this GPU lacks the path")
    rows = clustered(600, width, "cuda")
    with diagnostics.force_path(path):
        inertia = torch_knn.kmeans(rows, 70, 4).inertia
    assert inertia < 1.05 * torch_knn.kmeans(rows.double(), 70, 4).inertia


@pytest.mark.parametrize(("metric", "width"), [("euclidean", 72), ("cosine", 5)])
def test_joins(metric, width):
    rows = clustered(300, width, "cuda")
    exact = torch_knn.knn_graph(rows, 6, metric)
    start = torch_knn.forest_graph(rows, 6, metric, 2, 100).indices
    assert recall(torch_knn.nn_descent(rows, 6, metric, start * 2 - 9, 2), exact) > 0.99


@pytest.mark.parametrize(("metric", "width"), SHAPES)
def test_building_and_walking_a_graph(metric, width):
    rows = clustered(600, width, "cuda").repeat(2, 1)
    index, query = GraphIndex.build(rows, 8, metric), rows[:6] + 0.1
    for k, beam_width, mask in ((5, 100, None), (3, 3, rows[:, 0] > -2), (5, None, rows[:, 0] > 3)):
        exact = torch_knn.knn(query, rows, k, metric, corpus_mask=mask)
        assert recall(index.search(query, k, beam_width, corpus_mask=mask), exact) > 0.5
    for tensor in index.tensors()[2:]:
        fill_with_noise(tensor)
    assert index.search(query, 3, 20).indices.lt(len(rows)).all()


def test_a_beam_in_scratch_memory():
    rows = clustered(900, 4, "cpu")
    found = on_gpu(GraphIndex.build(rows, 4)).search(rows[:1].cuda(), 800, 900)
    assert_same(found, torch_knn.knn(rows[:1].cuda(), rows.cuda(), 800))


@pytest.mark.parametrize("kind", ["float32", "spilled", "rabitq", "pq", "graph"])
@pytest.mark.parametrize("metric", ["cosine", "inner_product"])
@pytest.mark.parametrize(("path", "count"), [("filter", 70), ("direct", 9), ("direct", 2)])
def test_a_search_for_a_recall(kind, metric, path, count):
    rows, query = clustered(900, 10, "cuda"), clustered(count, 10, "cuda", seed=1)
    build = GraphIndex.build if kind == "graph" else IVFIndex.build
    options = {"graph": {}, "spilled": {"spill": True}}.get(kind, {"storage": kind})
    index = build(rows, metric=metric, **options)
    groups = torch.arange(900, device="cuda") % 40
    for labels in (
        {"corpus_mask": rows[:, 0] > rows[:, 0].quantile(0.8)},
        {"query_group": groups[:count], "corpus_group": groups, "same_group": True},
    ):
        exact = torch_knn.knn(query, rows, 20, metric, **labels)
        with diagnostics.force_path(path):
            assert torch.equal(index.search(query, 20, **labels).indices >= 0, exact.indices >= 0)
            assert recall(index.search(query, 20, corpus=rows, **labels), exact) > 0.9


@pytest.mark.parametrize("spill", [False, True])
def test_hard_queries_take_the_room_that_the_others_leave(spill):
    generator = torch.Generator().manual_seed(0)
    rows, usual, hard = torch.randn(18_060, 8, generator=generator).split([6000, 12_000, 60])
    index = on_gpu(IVFIndex.build(rows, 1200, spill=spill))
    rows, usual, hard = rows.cuda(), usual.cuda(), hard.cuda() * (5 if spill else 3)

    def given_up(query):
        with diagnostics.force_path("direct"):
            expected = index.search(query, 10)
        with diagnostics.force_path("filter"):
            assert_same(index.search(query, 10), expected)
            count = diagnostics.last_search().redone_queries
        assert recall(expected, torch_knn.knn(query, rows, 10)) > 0.95
        return count

    alone = given_up(hard)
    assert given_up(torch.cat([usual[:5000], hard, usual[5000:]])) < alone - 5
    # No query leaves any room here.
    assert given_up(hard.repeat(200, 1)) == 200 * alone
