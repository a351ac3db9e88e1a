"""A failure upstream must not look like success: NaN reaches the loss."""

import math

import pytest
import torch

import torch_knn
from torch_knn import GraphIndex, IVFIndex, umap
from torch_knn.compat.pytorch3d import ball_query

BAD_VALUES = [math.nan, math.inf, -math.inf]


def assert_only_these_failed(found, failed):
    distances, indices = found
    assert torch.equal(distances.isnan(), failed[..., None].expand_as(distances))
    assert indices[failed].eq(-1).all()


def with_bad_rows(rows, width, value, device):
    x, failed = torch.randn(rows, width, device=device), torch.arange(rows, device=device) % 7 == 3
    x[failed, width // 2] = value
    return x, failed


@pytest.mark.parametrize("value", BAD_VALUES)
@pytest.mark.parametrize("largest", [False, True])
def test_a_query_that_is_not_finite_gets_nan(backend, real_metric, value, largest):
    query, failed = with_bad_rows(40, 24, value, backend)
    corpus = torch.randn(1500, 24, device=backend)
    found = torch_knn.knn(query, corpus, 5, real_metric, 3.0, largest=largest)
    assert_only_these_failed(found, failed)
    again = torch_knn.neighbor_distance(query, corpus, found.indices, real_metric, 3.0)
    torch.testing.assert_close(again, found.distances, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("width", [3, 20])
@pytest.mark.parametrize(
    "search",
    [
        lambda q, x: torch_knn.knn(q, x[:0], 3),
        lambda q, x: torch_knn.knn(q.double(), x, 400),
        lambda q, x: torch_knn.knn(q.half(), x[None], 3),
        lambda q, x: torch_knn.knn_graph(q, 3),
        lambda q, x: torch_knn.radius(q, x, 0.1, 3),
        lambda q, x: torch_knn.radius_graph(q, 0.1, 3),
        lambda q, x: torch_knn.knn_streamed(q, x.split(100), 3),
        lambda q, x: IVFIndex.build(x).search(q, 3),
        lambda q, x: IVFIndex.build(x, metric="cosine", storage="pq").search(q, 3, corpus=x),
        lambda q, x: IVFIndex(x.shape[1]).to(x.device).search(q, 3),
        lambda q, x: GraphIndex.build(x).search(q, 3),
        lambda q, x: GraphIndex.build(x).search(q, 3, corpus=x),
        lambda q, x: GraphIndex(x.shape[1]).to(x.device).search(q, 3),
    ],
)
def test_every_search_does_so(device, search, width):
    query, failed = with_bad_rows(30, width, math.inf, device)
    found = search(query, torch.randn(300, width, device=device))
    assert_only_these_failed([part.reshape(30, -1) for part in found], failed)


def test_a_query_that_takes_no_part_may_hold_anything(device):
    x, is_bad = with_bad_rows(30, 4, math.nan, device)
    masked = torch_knn.knn_graph(x, 3, mask=~is_bad)
    assert masked.distances[is_bad].eq(math.inf).all()
    ragged = torch_knn.knn_graph(x, 3, ptr=torch.tensor([4, 12, 20], device=device))
    positions = torch.arange(30, device=device)
    assert_only_these_failed(ragged, is_bad & (positions >= 4) & (positions < 20))


def triplet_loss(_, embedding):
    labels = torch.arange(len(embedding), device=embedding.device) % 4
    groups = {"query_group": labels, "corpus_group": labels}
    positive = torch_knn.knn(embedding, embedding, 1, same_group=True, largest=True, **groups)
    negative = torch_knn.knn(embedding, embedding, 1, **groups)
    return (positive.distances - negative.distances + 1).relu().mean()


def regression_loss(x, embedding):
    found = torch_knn.knn_graph(embedding, 5)
    weights = torch_knn.neighbor_weights(found.distances, torch.tensor(1.0))
    return (weights * torch_knn.gather_neighbors(x[:, 0], found.indices)).sum()


def placement_loss(x, embedding):
    return umap.transform(*torch_knn.knn(embedding, x, 5), x[:, :2], 1.5, 0.9).sum()


@pytest.mark.parametrize(
    "loss",
    [
        triplet_loss,
        regression_loss,
        placement_loss,
        torch_knn.nn.UMAPLoss(5),
        lambda x, embedding: torch_knn.nn.UMAPLoss(5)(embedding, x),
        lambda x, embedding: umap.edge_loss(x, embedding, 1.5, 0.9),
    ],
    ids=["triplet", "regression", "transform", "umap", "umap-of-nan-input", "edges"],
)
@pytest.mark.parametrize("diverged", [slice(None), slice(7, 8)], ids=["all", "one"])
def test_a_diverged_model_has_a_nan_loss(device, loss, diverged):
    x, embedding = torch.randn(2, 40, 4, device=device)
    assert loss(x, embedding).isfinite()
    embedding[diverged] = math.nan
    assert loss(x, embedding).isnan()


def test_a_ball_query_passes_nan_on_but_not_from_padding(device):
    points = torch.randn(1, 4, 3, device=device)
    points[0, [1, 3]] = math.nan
    found = ball_query(points, points[:, ::2], torch.tensor([3], device=device), K=2)
    assert found.dists.isnan().all(2).tolist() == [[False, True, False, False]]
    assert found.dists[0, [0, 2, 3]].isfinite().all()


def test_weights_tell_nan_from_padding(device):
    distances = torch.tensor([[1, math.nan], [1, math.inf], [math.inf, math.inf]], device=device)
    weights = torch_knn.neighbor_weights(distances, torch.tensor(1.0))
    assert weights[0].isnan().all()
    assert weights[1:].tolist() == [[1, 0], [0, 0]]


def test_a_query_that_failed_in_one_part_fails_in_the_merge(device):
    distances = torch.tensor([[[1.0], [2.0]], [[math.nan], [math.inf]]], device=device)
    indices = torch.tensor([[[0], [1]], [[-1], [-1]]], device=device)
    merged = torch_knn.merge_neighbors(list(distances), list(indices), 2)
    assert_only_these_failed(merged, torch.tensor([True, False], device=device))


@pytest.mark.cuda
@pytest.mark.sanitizer
@pytest.mark.parametrize("outside", [2, -7, 2**40, -(2**40)])
def test_an_index_outside_the_corpus_gives_nan_on_cuda(outside):
    x = torch.tensor([[0.0], [3.0]], device="cuda", requires_grad=True)
    indices = torch.tensor([[1, outside], [0, -1]], device="cuda")
    nan, inf = math.nan, math.inf

    def assert_equal(got, expected):
        torch.testing.assert_close(got, got.new_tensor(expected), equal_nan=True)

    distances = torch_knn.neighbor_distance(x, x, indices)
    assert_equal(distances, [[3, nan], [3, inf]])
    assert_equal(torch.autograd.grad(distances.sum(), x)[0], [[-2], [2]])
    assert_equal(torch_knn.gather_neighbors(x[:, 0], indices, 9), [[3, nan], [0, 9]])
    assert_equal(torch_knn.gather_neighbors(x[:, 0].long(), indices, 9), [[3, 9], [0, 9]])

    given = torch.ones(2, 2, device="cuda")
    assert umap.transform(given, indices, x, 1.5, 0.9).isnan().tolist() == [[True], [False]]
    assert umap.loss(x, *umap.fuzzy_graph(given, indices), 1.5, 0.9).isnan()
    edge_index = torch.tensor([[0, 1], [1, outside]], device="cuda")
    assert umap.loss(x, edge_index, given[0], 1.5, 0.9).isnan()
    assert umap.supervise(edge_index, given[0], indices[:, 0]).isnan().tolist() == [False, True]
    with pytest.raises(RuntimeError, match="edge_index"):
        umap.optimize_layout(x, edge_index, given[0], 1.5, 0.9)


@pytest.mark.cuda
@pytest.mark.sanitizer
@pytest.mark.parametrize("path", ["direct", "auto"])
def test_items_with_bad_offsets_get_nan_on_cuda(path):
    x = torch.randn(2500, 8, device="cuda")
    ptr = torch.tensor([0, 500, 900, 40, 2**40], device="cuda")
    with torch_knn.diagnostics.force_path(path):
        found = torch_knn.knn_graph(x, 3, ptr=ptr)
    assert_only_these_failed(found, torch.arange(2500, device="cuda") >= 900)
    assert torch.equal(found.indices[:500], torch_knn.knn_graph(x[:500], 3).indices)
