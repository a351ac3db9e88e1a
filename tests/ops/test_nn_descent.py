"""The forest's graph, and NN-descent."""

import math

import pytest
import torch
from index_oracle import clustered
from oracle import assert_same
from umap_data import digits, islands

import torch_knn
from torch_knn import forest_graph, knn_graph, nn_descent, recall


def check_lists(found, x, metric="euclidean", is_full=True):
    """Distinct valid neighbours, none of them self, in order and at their true distances."""
    k, own = found.indices.shape[-1], torch.arange(len(x), device=x.device)[:, None]
    ordered = found.indices.sort(1).values
    assert ((ordered[:, 1:] != ordered[:, :-1]) | (ordered[:, 1:] < 0)).all()
    assert ((found.indices != own) & (found.indices < len(x))).all()
    assert not is_full or found.indices[:, : len(x) - 1].ge(0).all()
    measured = torch_knn.neighbor_distance(x, x, found.indices, metric)
    assert_same(found, torch_knn.merge_neighbors([measured], [found.indices], k))
    return recall(found, knn_graph(x, k, metric))


@pytest.mark.parametrize("rows", [1, 2, 3, 16, 17, 63, 64, 65, 127, 128, 129, 1023, 1024, 1025])
@pytest.mark.parametrize("seed", range(2))
def test_recall_over_sizes(device, rows, seed):
    x = clustered(rows, 10, device, seed)
    assert check_lists(nn_descent(x, 15, seed=seed), x) > 0.99
    assert check_lists(forest_graph(x, 15, seed=seed), x) >= (1 if rows <= 64 else 0.95)


@pytest.mark.parametrize("width", [1, 2, 7, 64, 67, 200, 784])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_recall_over_widths(device, width, metric):
    x = torch.randn(700, 8, device=device) @ torch.randn(8, width, device=device)
    assert check_lists(nn_descent(x, 10, metric), x, metric) > 0.99


@pytest.mark.parametrize("k", [1, 5, 70, 200, 1796, 2000])
def test_recall_over_k_on_digits(device, k):
    x = digits(device, 1797 if k < 1000 else 300)[0]
    assert check_lists(nn_descent(x, k), x) > 0.99


def hard_rows(kind, device):
    x = clustered(3000, 12, device)
    if kind == "zero rows":
        x = torch.randn(3000, 12, device=device)
        x[::4] = 0
    if kind == "half equal":
        x[::2] = x[0].clone()
    if kind == "islands":
        x = islands([3, 12, 40, 945, 2000], device)[0]
    if kind == "outliers":
        x[::100] *= 1e25
    changed = {
        "all equal": x[:1].expand_as(x),
        "copies": x[:60].repeat(50, 1),
        "offset": x + 1e4,
    }
    return changed.get(kind, x)


@pytest.mark.parametrize(
    "kind", ["zero rows", "half equal", "all equal", "copies", "islands", "outliers", "offset"]
)
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_hard_data(device, kind, metric):
    x = hard_rows(kind, device)
    assert check_lists(nn_descent(x, 15, metric), x, metric) > 0.97
    assert check_lists(forest_graph(x, 15, metric), x, metric) > 0.8


@pytest.mark.parametrize(("leaf_size", "mates"), [(2, 1), (20, 15), (64, 63), (65, 63), (300, 255)])
def test_one_tree_pairs_all_the_rows_of_each_leaf_and_no_others(device, leaf_size, mates):
    x = clustered(512, 5, device)
    found = forest_graph(x, 300, n_trees=1, leaf_size=leaf_size)
    check_lists(found, x, is_full=False)
    assert found.indices.ge(0).sum(1).eq(mates).all()
    own = torch.arange(512, device=device)[:, None]
    leaves = torch.cat([own, found.indices[:, :mates]], 1).sort(1).values
    assert len(leaves.unique(dim=0)) == 512 // (mates + 1)


def test_rows_on_a_line_find_neighbours_across_every_median(device):
    x = torch.rand(4096, 1, device=device).cumsum(0) * torch.randn(5, device=device)
    for graph in (forest_graph, nn_descent):
        assert check_lists(graph(x, 10), x) > 0.999


def test_more_trees_and_more_iterations_find_more(device):
    x = torch.randn(4000, 12, device=device)
    by_trees = [check_lists(forest_graph(x, 10, n_trees=trees), x) for trees in (1, 4, 16)]
    by_steps = [check_lists(nn_descent(x, 10, n_trees=1, max_iter=steps), x) for steps in (0, 2, 9)]
    assert by_trees[0] + 0.2 < by_trees[1] < by_trees[2] - 0.1
    assert by_steps[0] + 0.1 < by_steps[1] < by_steps[2] - 0.1
    assert_same(nn_descent(x, 10, tolerance=1), nn_descent(x, 10, max_iter=0))


def test_any_start_will_do(device):
    x = clustered(600, 6, device)
    exact, own = knn_graph(x, 70), torch.arange(600, device=device)[:, None]
    assert_same(nn_descent(x, 70, init=exact.indices.flip(1).int(), max_iter=0), exact)
    for init in (own[:, :0], torch.cat([own, own * 0, own * 0, own * 0 - 1], 1)):
        assert check_lists(nn_descent(x, 8, init=init), x) > 0.99
    if device == "cpu":
        with pytest.raises(RuntimeError, match=r"init must be -1 \(padding\) or within \[0, 600\)"):
            nn_descent(x, 8, init=own + 1)
    else:
        assert check_lists(nn_descent(x, 8, init=own * 1000 - 7), x) > 0.99


@pytest.mark.parametrize("graph", [forest_graph, nn_descent])
@pytest.mark.parametrize("kind", ["plain", "half equal"])
@pytest.mark.usefixtures("several_threads")
def test_one_seed_gives_one_graph_however_crowded(device, graph, kind):
    x = torch.randn(6000 if device == "cpu" else 200_000, 32, device=device)
    x[:: 2 if kind == "half equal" else 1000] = 0
    state, first = torch.get_rng_state(), graph(x, 10, seed=4)
    torch.set_num_threads(1)
    assert_same(graph(x, 10, seed=4), first)
    assert not torch.equal(graph(x, 10, seed=5).indices, first.indices)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.torch_version
@pytest.mark.parametrize("graph", [forest_graph, nn_descent])
def test_batches_strides_and_derivatives(device, graph):
    x = torch.randn(3, 2, 9, dtype=torch.float64, device=device).permute(1, 2, 0).requires_grad_()
    assert_same(graph(x, 3), knn_graph(x, 3))
    assert torch.autograd.gradcheck(lambda x: graph(x, 3).distances, x, nondet_tol=1e-12)
    assert_same(torch.vmap(graph, (0, None))(x, 3), knn_graph(x, 3))
    for empty in (x[:0], x[:, :0], x[..., :0]):
        assert_same(graph(empty, 3), knn_graph(empty, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: forest_graph(x.where(x != 23, math.inf), 2), r"x must be finite.* in row 7"),
        (lambda x: nn_descent(x.where(x != 23, math.nan), 2), r"x must be finite.* in row 7"),
        (lambda x: nn_descent(x, -1), "k must be at least 0"),
        (lambda x: nn_descent(x[0], 1), "x must have shape"),
        (lambda x: nn_descent(x, 2, "inner_product"), "for an approximate graph, got 'inner_pro"),
        (lambda x: forest_graph(x, 2, n_trees=0), r"n_trees must be within \[1,"),
        (lambda x: nn_descent(x, 2, n_trees=-1), r"n_trees must be within \[0,"),
        (lambda x: forest_graph(x, 2, leaf_size=1), r"leaf_size must be within \[2,"),
        (lambda x: nn_descent(x, 2, max_iter=-1), r"max_iter must be within \[0,"),
        (lambda x: nn_descent(x, 2, tolerance=math.nan), "tolerance must be at least 0"),
        (lambda x: nn_descent(x, 2, init=x), "init must be int64 or int32"),
        (lambda x: nn_descent(x, 2, init=x[1:].long()), "init must have a row of indices for each"),
    ],
)
def test_bad_input(device, call, message):
    with pytest.raises(RuntimeError, match=message):
        call(torch.arange(30.0, device=device).view(10, 3))
