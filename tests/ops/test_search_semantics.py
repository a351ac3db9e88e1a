"""Small cases whose answers are written out."""

import math

import pytest
import scipy.spatial.distance
import torch
from oracle import assert_same, check_graph, check_knn, distances

import torch_knn

INF = math.inf


def line(device, *positions):
    return torch.tensor(positions, dtype=torch.float32, device=device)[:, None]


def test_ties_go_to_the_lower_index(backend):
    query, corpus = line(backend, 0), line(backend, 2, -1, 1, -2)
    nearest = torch_knn.knn(query, corpus, 5)
    assert nearest.indices.tolist() == [[1, 2, 0, 3, -1]]
    assert nearest.distances.tolist() == [[1, 1, 2, 2, INF]]
    farthest = torch_knn.knn(query, corpus, 5, largest=True)
    assert farthest.indices.tolist() == [[0, 3, 1, 2, -1]]
    assert farthest.distances.tolist() == [[2, 2, 1, 1, -INF]]


def test_self_is_excluded_by_index(backend):
    x = line(backend, 5, 5, 5, 7)
    assert torch_knn.knn_graph(x, 2).indices.tolist() == [[1, 2], [0, 2], [0, 1], [0, 1]]
    with_self = torch_knn.knn_graph(x, 2, include_self=True)
    assert with_self.indices.tolist() == [[0, 1], [0, 1], [0, 1], [3, 0]]


def test_ragged_indices_are_global_and_uncovered_rows_are_padding(backend):
    x = line(backend, 0, 1, 2, 3, 5, 6)
    found = torch_knn.knn_graph(x, 2, ptr=torch.tensor([1, 1, 3, 3, 5], device=backend))
    assert found.indices.tolist() == [[-1, -1], [2, -1], [1, -1], [4, -1], [3, -1], [-1, -1]]


def test_a_negative_group_equals_none(backend):
    x, group = line(backend, 0, 1, 3, 6), torch.tensor([-1, -1, 4, 4], device=backend)
    assert torch_knn.knn_graph(x, 1, group=group).indices.tolist() == [[1], [0], [1], [1]]
    same = torch_knn.knn_graph(x, 1, group=group, same_group=True)
    assert same.indices.tolist() == [[-1], [-1], [3], [2]]


def test_one_mask_can_serve_every_item(backend):
    x = torch.randn(3, 20, 4, device=backend)
    check_graph(x, 4, mask=torch.rand(20, device=backend) < 0.5)


def test_cosine_of_zero_equal_and_opposite_rows(backend):
    row = torch.randn(1, 37, device=backend)
    x = torch.cat([row, 0 * row, -row, 0 * row])
    matrix = torch_knn.neighbor_distance(
        x, x, torch.arange(4, device=backend).expand(4, 4), "cosine"
    )
    assert matrix[0, 0] == 0
    assert 2 - 2e-6 <= matrix[0, 2] <= 2
    assert matrix[1].tolist() == matrix[:, 3].tolist() == [1, 1, 1, 1]
    assert torch_knn.knn(x[:1], x, 4, "cosine").indices.tolist() == [[0, 1, 3, 2]]


@pytest.mark.parametrize("name", ["euclidean", "sqeuclidean", "cosine"])
def test_the_oracle_agrees_with_scipy(name):
    query, corpus = torch.randn(9, 5).double(), torch.randn(11, 5).double()
    expected = scipy.spatial.distance.cdist(query, corpus, name)
    torch.testing.assert_close(distances(query, corpus, name), torch.from_numpy(expected))


def test_l2_is_euclidean(device):
    x = torch.randn(20, 3, device=device)
    assert_same(torch_knn.knn_graph(x, 3, "l2"), torch_knn.knn_graph(x, 3))


@pytest.mark.parametrize(
    ("query_dtype", "corpus_dtype", "expected"),
    [
        (torch.float16, torch.float16, torch.float32),
        (torch.bfloat16, torch.uint8, torch.float32),
        (torch.int8, torch.uint8, torch.float32),
        (torch.float16, torch.float64, torch.float64),
    ],
)
def test_result_dtypes(device, query_dtype, corpus_dtype, expected):
    query, corpus = line(device, -100).to(query_dtype), line(device, 200).to(corpus_dtype)
    found = torch_knn.knn(query, corpus, 1)
    assert (found.distances.dtype, found.indices.dtype) == (expected, torch.int64)
    assert found.distances.item() == 300


@pytest.mark.parametrize(
    ("query_shape", "corpus_shape", "k"),
    [
        ((0, 4), (9, 4), 3),
        ((5, 4), (0, 4), 3),
        ((5, 4), (9, 4), 0),
        ((5, 0), (9, 0), 3),
        ((0, 5, 4), (9, 4), 3),
        ((5, 4), (0, 9, 4), 3),
    ],
)
def test_empty_inputs(backend, metric, query_shape, corpus_shape, k):
    query = torch.randn(query_shape, device=backend, requires_grad=True)
    corpus = torch.randn(corpus_shape, device=backend, requires_grad=True)
    found = check_knn(query, corpus, k, metric).distances
    gradients = torch.autograd.grad(found.sum(), (query, corpus), create_graph=True)
    second = torch.autograd.grad(sum(g.sum() for g in gradients), (query, corpus))
    for gradient, like in zip(gradients + second, (query, corpus) * 2, strict=True):
        assert torch.equal(gradient, torch.zeros_like(like))


def test_modules_pass_their_arguments_on(device):
    x = torch.randn(30, 4, device=device)
    ptr, mask = torch.tensor([0, 12, 30], device=device), torch.rand(30, device=device) < 0.8
    group = torch.randint(0, 2, (30,), device=device)
    graph = torch_knn.nn.KNNGraph(3, "cosine")
    assert repr(graph) == "KNNGraph(k=3, metric='cosine')"
    arguments = (ptr, mask, group, True, True)
    assert_same(graph(x, *arguments), torch_knn.knn_graph(x, 3, "cosine", 2.0, *arguments))
    arguments = (ptr, ptr // 2, mask, ~mask, group, 1 - group, True, True)
    assert_same(
        torch_knn.nn.KNN(3, "cosine")(x, x.flip(0), *arguments),
        torch_knn.knn(x, x.flip(0), 3, "cosine", 2.0, *arguments),
    )


def test_a_smaller_k_is_a_prefix(backend, metric):
    query, corpus = (torch.randint(0, 3, (rows, 6)).float().to(backend) for rows in (70, 900))
    whole = torch_knn.knn(query, corpus, 200, metric)
    for k in (1, 7, 33):
        assert_same(torch_knn.knn(query, corpus, k, metric), [part[:, :k] for part in whole])
