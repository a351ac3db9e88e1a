"""Ctrl-C stops every long call on the CPU, and absurd settings are refused before they start."""

import signal
import time

import pytest
import torch

import torch_knn
from torch_knn import UMAP, GraphIndex, IVFIndex, ParametricUMAP, umap
from torch_knn.compat import pytorch3d

# The handler of a call that ignores signals runs only at its end, a minute or more later.
PATIENCE = 10


def with_backward():
    x = torch.randn(2000, 2000, requires_grad=True)
    indices = torch.randint(2000, (2000, 6000))
    # The kernel alone, since the forward pass would take as long again.
    ones = torch.ones(2000, 6000)
    backward = torch.ops.torch_knn._neighbor_distance_backward
    return lambda: backward(ones, x, x, indices, ones, "minkowski", 3.5, 2)


def long_call(name):
    wide, points = torch.randn(4000, 2000), torch.randn(1, 400_000, 12)
    return {
        "pairwise_distance": lambda: torch_knn.pairwise_distance(wide, None, "minkowski", 3.5),
        "knn": lambda: torch_knn.knn_graph(wide, 3, "minkowski", 3.5),
        "filtered knn": lambda: torch_knn.knn_graph(torch.randn(600_000, 32), 3),
        "ball_query": lambda: pytorch3d.ball_query(points, points + 99, K=2, radius=0.1),
        "farthest_points": lambda: torch_knn.farthest_points(points, 200_000),
        "kmeans": lambda: torch_knn.kmeans(points, 20_000, n_iter=1000),
        "forest_graph": lambda: torch_knn.forest_graph(points[0], 10, n_trees=4000),
        "UMAP": lambda: UMAP(n_components=1000, n_epochs=10**5).fit(points[0, :2000]),
    }.get(name) or with_backward()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "name",
    [
        "pairwise_distance",
        "knn",
        "filtered knn",
        "backward",
        "ball_query",
        "farthest_points",
        "kmeans",
        "forest_graph",
        "UMAP",
    ],
)
def test_ctrl_c_stops_a_call(name, threads):
    """The clock counts CPU time, so a busy machine changes nothing."""
    call = long_call(name)
    handler_before = signal.signal(signal.SIGPROF, signal.default_int_handler)
    torch.set_num_threads(threads)
    start = time.process_time()
    signal.setitimer(signal.ITIMER_PROF, 0.7)
    try:
        with pytest.raises(KeyboardInterrupt):
            call()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler_before)
    assert time.process_time() - start < PATIENCE
    assert torch_knn.knn_graph(torch.arange(3.0)[:, None], 1).indices.tolist() == [[1], [0], [1]]


ABSURD = 10**9


@pytest.mark.parametrize("kind", [UMAP, ParametricUMAP])
@pytest.mark.parametrize(
    ("name", "limit"),
    [("n_jobs", 1024), ("n_components", 4096), ("negative_sample_rate", 4096), ("n_epochs", 10**6)],
)
def test_an_estimator_names_the_limit_of_an_absurd_setting(kind, name, limit):
    with pytest.raises(ValueError, match=rf"{name} must be .*\b{limit}\b.* got {ABSURD}"):
        kind(**{name: ABSURD}).fit(torch.randn(30, 3))


@pytest.mark.parametrize(
    ("name", "limit", "call"),
    [
        ("n_trees", 4096, lambda x, graph, **bad: torch_knn.forest_graph(x, 3, **bad)),
        ("n_trees", 4096, lambda x, graph, **bad: torch_knn.nn_descent(x, 3, **bad)),
        ("degree", 4096, lambda x, graph, **bad: GraphIndex.build(x, **bad)),
        ("n_iter", 10**6, lambda x, graph, **bad: torch_knn.kmeans(x, 3, **bad)),
        ("n_components", 4096, lambda x, graph, **bad: umap.spectral_init(*graph, 30, **bad)),
        ("n_epochs", 10**6, lambda x, graph, **bad: umap.optimize_layout(x, *graph, 1, 1, **bad)),
        ("negative_sample_rate", 4096, lambda x, graph, **bad: umap.loss(x, *graph, 1, 1, **bad)),
        ("negative_sample_rate", 4096, lambda x, graph, **bad: umap.edge_loss(x, x, 1, 1, **bad)),
    ],
)
def test_an_operator_names_the_limit_of_an_absurd_setting(device, name, limit, call):
    x = torch.randn(30, 3, device=device)
    with pytest.raises(RuntimeError, match=rf"{name} must be within \[\d, {limit}\], got {ABSURD}"):
        call(x, umap.fuzzy_graph(*torch_knn.knn_graph(x, 3)), **{name: ABSURD})


def test_counts_that_the_data_caps_may_be_huge(device):
    x = torch.randn(30, 3, device=device)
    exact = torch_knn.knn(x, x, 3).indices
    assert torch.equal(IVFIndex.build(x, 4).search(x, 3, n_probe=ABSURD).indices, exact)
    assert torch.equal(GraphIndex.build(x).search(x, 3, beam_width=ABSURD).indices, exact)
    assert torch.equal(torch_knn.forest_graph(x, 2, leaf_size=ABSURD).indices, exact[:, 1:])
    assert torch.equal(torch_knn.nn_descent(x, 2, max_iter=ABSURD).indices, exact[:, 1:])
