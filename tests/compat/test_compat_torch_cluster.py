import math
import subprocess
import sys
import warnings

import pytest
import torch

import torch_knn
from torch_knn.compat import torch_cluster as cluster
from torch_knn.diagnostics import force_path

pytestmark = pytest.mark.filterwarnings("ignore:A radius graph lost edges")


@pytest.fixture
def clouds(device):
    """Small integers, so that many pairs lie exactly on a radius. Item 1 has no rows in x."""
    x, y = (torch.randint(4, (rows, 2), device=device).float() for rows in (30, 12))
    batch_x = torch.tensor([0] * 18 + [2] * 2 + [3] * 10, device=device)
    return x, y, batch_x, torch.tensor([0] * 6 + [1] * 2 + [2] * 4, device=device)


def expected_edges(x, y, batch_x, batch_y, k, r=math.inf, loop=True, by_index=False):
    edges = []
    for centre, (point, item) in enumerate(zip(y.tolist(), batch_y.tolist(), strict=True)):
        near = sorted(
            (math.dist(point, other), row)
            for row, (other, of_other) in enumerate(zip(x.tolist(), batch_x.tolist(), strict=True))
            if of_other == item and (loop or row != centre)
        )
        rows = [row for distance, row in near if distance < r]
        edges += [[centre, row] for row in (sorted(rows) if by_index else rows)[:k]]
    return edges


@pytest.mark.parametrize("k", [3, 10**9])
def test_searches_index_y_in_row_0(clouds, k):
    x, y, batch_x, batch_y = clouds
    assert cluster.knn(x, y, k, batch_x, batch_y).T.tolist() == expected_edges(*clouds, k)
    found = cluster.radius(x, y, 2.0, batch_x, batch_y, k, batch_size=6)
    assert found.T.tolist() == expected_edges(*clouds, k, r=2, by_index=True)


@pytest.mark.sanitizer
@pytest.mark.parametrize("path", ["direct", "spatial"])
@pytest.mark.parametrize(("width", "r"), [(2, 3.0), (7, 5.0), (12, 7.0)])
@pytest.mark.parametrize("k", [0, 20, 200, 10**9])
@pytest.mark.parametrize("ignores", [False, True])
def test_radius_keeps_the_first_rows_of_a_full_ball(device, path, width, r, k, ignores):
    x = torch.randint(6, (900, width), device=device).float()
    batch = (torch.arange(900, device=device) > 60).long()
    y, batch_y = x[:90].clone(), batch[:90]
    x[5], y[7] = math.nan, math.inf
    is_edge = ((y[:, None] - x).square().sum(2) < r * r) & (batch_y[:, None] == batch)
    if ignores:
        is_edge.fill_diagonal_(False)
    assert is_edge.sum(1).max() > 200
    with force_path(path):
        found = cluster.radius(x, y, r, batch, batch_y, k, ignore_same_index=ignores)
    assert torch.equal(found.T, (is_edge & (is_edge.cumsum(1) <= k)).nonzero())


def test_a_wider_radius_reaches_farther(device):
    x = torch.rand(2000, 3, device=device)
    for r in (0.4, 0.8):
        centres, rows = cluster.radius(x, x[:50], r)
        assert 0.9 * r < (x[centres] - x[rows]).norm(dim=1).max() < r


@pytest.mark.parametrize("loop", [False, True])
def test_a_graph_warns_when_its_cap_cuts_edges(device, loop):
    x = torch.arange(5.0, device=device)
    torch.set_warn_always(True)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            cluster.radius_graph(x, 9.0, loop=loop, max_num_neighbors=4 + loop)
            cluster.radius(x, x, 9.0, max_num_neighbors=2)
        with pytest.warns(UserWarning, match="A radius graph lost edges"):
            cluster.radius_graph(x, 9.0, loop=loop, max_num_neighbors=3 + loop)
    finally:
        torch.set_warn_always(False)


def test_a_huge_cap_costs_only_the_edges(device):
    x = torch.arange(400_000.0, device=device)
    assert cluster.radius_graph(x, 1.5, max_num_neighbors=10**9).shape == (2, 799_998)
    assert cluster.radius(x, x, 1.5, max_num_neighbors=10**9).shape == (2, 1_199_998)


@pytest.mark.parametrize("loop", [False, True])
@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_graphs_follow_the_flow(clouds, loop, flow):
    x, _, batch, _ = clouds
    for found, r in [
        (cluster.knn_graph(x, 4, batch, loop, flow), math.inf),
        (cluster.radius_graph(x, 2, batch, loop, 4, flow), 2),
    ]:
        by_centre = found.flip(0) if flow == "source_to_target" else found
        assert by_centre.T.tolist() == expected_edges(x, x, batch, batch, 4, r, loop)


def test_vectors_integers_cosine_and_empty_input(device):
    line = torch.tensor([0, 2**40, 2**40 + 1, 2**40 + 3], device=device)
    assert cluster.knn_graph(line, 1).tolist() == [[1, 2, 1, 2], [0, 1, 2, 3]]
    x = torch.tensor([[1.0, 1.5], [9, 9]], device=device, requires_grad=True)
    assert cluster.knn(x, torch.ones(1, 2, device=device), 1, cosine=True).tolist() == [[0], [1]]
    none = line[:0]
    for edges in (
        cluster.knn(x[:0], x, 2),
        cluster.radius(x, x[:0], 1.0),
        cluster.knn_graph(x[:0], 2, none),
        cluster.knn(x[:0], x, 2, none, torch.arange(2, device=device)),
    ):
        assert (edges.shape, edges.dtype) == ((2, 0), torch.int64)
    assert cluster.fps(x[:0], none).tolist() == []


def test_nearest_indexes_y_for_each_x(clouds):
    x, y, batch_x, batch_y = clouds
    expected = expected_edges(y, x[:20], batch_y, batch_x[:20], 1)
    assert cluster.nearest(x[:20], y, batch_x[:20], batch_y).tolist() == [
        row for _, row in expected
    ]
    with pytest.raises(ValueError, match=r"have a finite row of y .* none for row 20"):
        cluster.nearest(*clouds)


def test_fps_takes_a_share_of_each_item(device):
    x = torch.tensor([0.0, 1, 10, 4, 7, 50, 51, 60], device=device)
    batch = torch.tensor([0] * 5 + [2] * 3, device=device)
    assert cluster.fps(x, batch, random_start=False).tolist() == [0, 2, 3, 5, 7]
    ratios = torch.tensor([0.2, 1.0])
    assert cluster.fps(x.view(8, 1, 1), None, ratios, False, ptr=[0, 5, 8]).tolist() == [0, 5, 7, 6]
    assert len(cluster.fps(torch.randn(10, 3, device=device), ratio=0.3)) == 3
    assert {int(cluster.fps(x, ratio=0.1)) for _ in range(150)} == set(range(8))


@pytest.mark.parametrize("path", ["direct", "spatial"])
@pytest.mark.parametrize(("rows", "width"), [(1200, 3), (20_000, 40)])
def test_fps_gives_each_item_its_own_count(device, path, rows, width):
    x = torch.randn(rows, width, device=device)
    x[11:14] = torch.nan
    ptr = torch.tensor([0, 10, 10, 15, 100, 700, rows], device=device)
    ratios, counts = torch.tensor([0.0, 1, 1, 0.01, 0.5, 2**-9]), [0, 0, 2, 1, 300]
    counts.append(math.ceil((rows - 700) / 512))
    padded = torch_knn.farthest_points(x, 300, ptr, random_start=False)
    with force_path(path):
        got = cluster.fps(x, None, ratios, False, ptr=ptr)
    assert got.equal(torch.cat([row[:count] for row, count in zip(padded, counts, strict=True)]))


def test_fps_of_one_large_item_among_many_takes_no_padding(device):
    """Padded to the largest count, the samples would take 160 GB."""
    batch = (torch.arange(1_040_000, device=device) - 39_999).clamp_min(0)
    samples = cluster.fps(torch.randn(len(batch), 2, device=device), batch)
    assert samples[:20_000].unique().numel() == 20_000
    assert samples[20_000:].equal(torch.arange(40_000, len(batch), device=device))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, batch: cluster.knn_graph(x, 1, batch.flip(0)), "batch must be sorted"),
        (lambda x, batch: cluster.knn_graph(x, 1, batch[1:]), "batch must have one entry"),
        (lambda x, batch: cluster.knn_graph(x, 1, batch, batch_size=2), "within"),
        (lambda x, batch: cluster.knn_graph(x, 1, flow="up"), "flow must be .* got 'up'"),
        (lambda x, batch: cluster.knn_graph(x[None], 1), r"got \[1, 4, 2\]"),
        (lambda x, batch: cluster.knn(x, x, 1, batch), "must be given together"),
        (lambda x, batch: cluster.radius(x, x, -1.0), "r must be at least 0, got -1"),
        (lambda x, batch: cluster.knn(x, x, 1, batch, batch.flip(0)), "batch_y must be sorted"),
        (lambda x, batch: cluster.knn(x, x[:, :1], 1), "x and y must have the same width"),
        (lambda x, batch: cluster.radius(x, x, 1.0, max_num_neighbors=-1), "max_num_neighbors"),
        (lambda x, batch: cluster.fps(x, ratio=1.5), "ratio must be within"),
    ],
)
def test_bad_input(device, call, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        call(torch.zeros(4, 2, device=device), torch.arange(4, device=device))


def test_a_side_without_rows_may_have_any_width(device):
    x, none = torch.zeros(4, 2, device=device), torch.empty(0, device=device)
    assert cluster.knn(none, x, 2).shape == cluster.radius(x, none, 1.0).shape == (2, 0)


@pytest.mark.torchscript
def test_they_script(clouds):
    x, y, batch_x, batch_y = clouds
    for function, arguments in [
        (cluster.knn, (x, y, 2, batch_x, batch_y)),
        (cluster.knn_graph, (x, 2, batch_x)),
        (cluster.radius, (x, y, 1.5, batch_x, batch_y)),
        (cluster.radius_graph, (x, 1.5, batch_x)),
        (cluster.nearest, (x, y)),
        (cluster.fps, (x, batch_x, 0.5, False)),
    ]:
        assert torch.equal(torch.jit.script(function)(*arguments), function(*arguments))


@pytest.mark.parametrize("has_original", [False, True])
def test_install_serves_imports_of_torch_cluster(tmp_path, has_original):
    if has_original:
        (tmp_path / "torch_cluster.py").write_text("knn = None\nrandom_walk = 'kept'\n")
    program = f"""
import sys
sys.modules["torch_geometric"] = None
from torch_knn import compat
compat.torch_cluster.install()
compat.torch_cluster.install()
import torch_cluster
assert torch_cluster.knn is compat.torch_cluster.knn
assert hasattr(torch_cluster, "random_walk") == {has_original}
assert hasattr(torch_cluster, "__version__") != {has_original}
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
