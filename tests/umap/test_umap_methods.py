"""inverse_transform, update, graphs of new rows, and combinations of models."""

import pickle

import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from umap_data import agreement, digits, graph_of, trustworthiness

import torch_knn
from torch_knn import UMAP, umap


def shuffled_digits(device):
    order = torch.randperm(1797)
    return (part[order] for part in digits(device))


def test_the_inverse_finds_rows_like_those_at_a_place(device):
    rows, _ = shuffled_digits(device)
    model = UMAP(random_state=0).fit(rows[:1500])
    found = model.inverse_transform(model.transform(rows[1500:]))
    # umap-learn 0.6.1 has 8.3, and the mean of all rows 18.8.
    assert (found - rows[1500:]).square().mean() < 7


@pytest.mark.parametrize("space", ["euclidean", "haversine"])
def test_the_inverse_is_differentiable(device, space):
    rows = torch.randn(60, 4, device=device, dtype=torch.float64) + 1e9
    model = UMAP(output_metric=space, random_state=0).fit(rows)
    places = (model.embedding_[:5] + 0.05).requires_grad_()
    step = 1e-3 * torch.randn_like(places)
    (gradient,) = torch.autograd.grad(model.inverse_transform(places).sum(), places)
    change = model.inverse_transform(places + step) - model.inverse_transform(places - step)
    torch.testing.assert_close(
        change.sum(1).float(), 2 * (gradient * step).sum(1), rtol=0.1, atol=1e-4
    )


def test_the_inverse_crosses_the_date_line():
    rows = torch.tensor([0.3, torch.pi]) + 0.01 * torch.randn(50, 2)
    rows[:, 1] -= 2 * torch.pi * (rows[:, 1] > torch.pi)
    model = UMAP(metric="haversine", random_state=0).fit(rows)
    assert model.inverse_transform(model.embedding_)[:, 1].abs().min() > 3.1


def test_an_update_makes_room_for_new_classes(device):
    rows, labels = digits(device)
    order = (labels >= 8).long().argsort(stable=True)
    rows, labels, old = rows[order], labels[order], int((labels < 8).sum())
    model = UMAP(random_state=0).fit(rows[:old])
    before = model.embedding_
    assert model.update(rows[old:]) is model
    assert model.graph_.shape == (1797, 1797)
    assert model.transform(rows).equal(model.embedding_)
    assert trustworthiness(rows, model.embedding_) > 0.98
    assert agreement(model.embedding_, labels) > 0.96
    assert (model.embedding_[:old] - before).norm(dim=1).median() < 3


def test_a_small_update_leaves_the_picture(device):
    rows, _ = digits(device, 901)
    model = UMAP(random_state=0).fit(rows[:900])
    before = model.embedding_
    assert (model.update(rows[900:]).embedding_[:900] - before).norm(dim=1).mean() < 0.1


def test_a_refused_update_leaves_the_fit():
    rows = torch.randn(40, 3)
    model = UMAP(n_epochs=5).fit(rows)
    before = model.transform(rows)
    for bad in torch.randn(5, 4), torch.full((5, 3), torch.nan):
        with pytest.raises(ValueError, match=r"features|NaN|finite"):
            model.update(bad)
    assert model.transform(rows).equal(before)
    with pytest.raises(ValueError, match="would lose the targets"):
        pickle.loads(pickle.dumps(model.fit(rows, rows[:, 0] > 0))).update(rows)


def test_the_graph_mode_gives_memberships(device):
    rows = torch.randn(130, 5, device=device)
    model = UMAP(transform_mode="graph", n_epochs=1)
    assert (model.fit_transform(rows[:100]) != model.graph_).nnz == 0
    assert len(model.get_feature_names_out()) == 100
    matrix = torch.tensor(model.transform(rows[100:]).toarray(), device=device)
    distances, indices = torch_knn.knn(rows[100:], rows[:100], 15)
    weights = matrix.gather(1, indices)
    assert matrix.count_nonzero() == weights.count_nonzero() == 30 * 15
    # Each is exp(-distance / sigma), and all but the nearest sum to log2(n_neighbors).
    rates = weights.log() / distances
    torch.testing.assert_close(rates, rates[:, :1].expand(-1, 15), rtol=1e-3, atol=0)
    np.testing.assert_allclose(weights[:, 1:].sum(1).cpu(), np.log2(15), rtol=1e-3)


def test_models_of_two_views_are_combined(device, tmp_path):
    rows, labels = digits(device)
    upper, lower = (UMAP(random_state=0).fit(half) for half in rows.split(32, 1))
    both, either, alone = upper * lower, upper + lower, upper - lower
    halves = max(agreement(model.embedding_, labels) for model in (upper, lower))
    assert agreement(alone.embedding_, labels) < halves + 0.01
    assert agreement(either.embedding_, labels) > 0.89  # umap-learn 0.6.1 has 0.92,
    assert agreement(both.embedding_, labels) > 0.94  # and 0.96.
    both.save(tmp_path / "model")
    assert UMAP.load(tmp_path / "model").embedding_.equal(both.embedding_)
    assert (both + upper).embedding_.shape == (1797, 2)
    with pytest.raises(ValueError, match="no training rows"):
        both.transform(rows)
    with pytest.raises(ValueError, match="the same rows"):
        upper * UMAP(n_epochs=1).fit(rows[:50])


@pytest.mark.filterwarnings("ignore:n_neighbors is capped", "ignore:.*no real neighbour")
def test_a_union_shows_a_column_of_categories(device):
    rows, kinds = torch.randn(900, 5, device=device), torch.randint(3, (900,), device=device)
    categorical = UMAP(metric="dice").fit(torch.nn.functional.one_hot(kinds))
    assert agreement((UMAP(random_state=0).fit(rows) + categorical).embedding_, kinds) > 0.9


def two_views(device, width=3):
    rows = torch.randn(150, width + 1, device=device)
    return [graph_of(part) for part in rows.unfold(1, width, 1).unbind(1)]


MOST_POWER = 1000


def evening_powers(sides):
    """For each row, the power at which it sums to log2(15), or MOST_POWER if that is too little."""

    def excess(power, row):
        return (row[row > 0] ** power).sum() - np.log2(15)

    return np.array(
        [
            brentq(excess, 0, MOST_POWER, row) if excess(MOST_POWER, row) < 0 else MOST_POWER
            for row in sides
        ]
    )


@pytest.mark.parametrize("operation", ["intersection", "union"])
@pytest.mark.parametrize("width", [1, 3, 30])
@pytest.mark.parametrize("seed", range(4))
def test_a_combination_is_evened_out_exactly(device, operation, width, seed):
    torch.manual_seed(seed)
    graphs = two_views(device, width)
    dense = [umap.to_scipy(graph, 150).toarray().astype(float) for graph in graphs]
    first, second = (np.where(weights > 0, weights, 1e-8) for weights in dense)
    joined = first + second - first * second if operation == "union" else first * second
    joined *= sum(dense) > 0
    sides = joined / joined.max(1, keepdims=True)
    sides **= evening_powers(sides)[:, None]
    got = umap.combine(*graphs[0], *graphs[1], 150, operation, even_out=True, absent_weight=1e-8)
    assert abs(umap.to_scipy(got, 150) - (sides + sides.T - sides * sides.T)).max() < 1e-6


@pytest.mark.parametrize("operation", ["intersection", "union"])
@pytest.mark.parametrize("seed", range(4))
def test_graphs_are_combined_as_by_umap_learn(device, operation, seed):
    torch.manual_seed(seed)
    peer, graphs = pytest.importorskip("umap.umap_"), two_views(device)
    first, second = (umap.to_scipy(graph, 150) for graph in graphs)
    if operation == "union":
        joined = peer.general_simplicial_set_union(first, second)
    else:
        joined = peer.general_simplicial_set_intersection(first, second, 0.5)
    # No power evens out four weights of 1. There, umap-learn's result is its rounding error.
    sides = joined.toarray().astype(float)
    is_even = evening_powers(sides / sides.max(1, keepdims=True)) < MOST_POWER
    assert is_even.mean() > 0.7
    expected = peer.reset_local_connectivity(joined, True)
    got = umap.combine(*graphs[0], *graphs[1], 150, operation, even_out=True)
    assert abs(umap.to_scipy(got, 150) - expected).toarray()[is_even][:, is_even].max() < 1e-4


def test_a_difference_keeps_what_the_second_graph_lacks(device):
    graphs = two_views(device)
    first, second = (umap.to_scipy(graph, 150).toarray() for graph in graphs)
    product = first * (1 - second)
    sides = product / product.max(1, keepdims=True)
    got = umap.combine(*graphs[0], *graphs[1], 150, "difference", absent_weight=0.0)
    np.testing.assert_allclose(
        umap.to_scipy(got, 150).toarray(), sides + sides.T - sides * sides.T, atol=1e-5
    )


@pytest.mark.parametrize("operation", ["intersection", "union", "difference"])
def test_a_combination_is_differentiable(device, operation, deterministic):
    edges = [graph_of(torch.randn(14, 2, device=device), 6).edge_index for _ in range(2)]
    weights = [(0.1 + 0.8 * torch.rand(84, device=device).double()) for _ in range(2)]

    def combined(first, second):
        return umap.combine(edges[0], first, edges[1], second, 14, operation, 0.4, True).weights

    assert torch.autograd.gradcheck(combined, [part.requires_grad_() for part in weights])
