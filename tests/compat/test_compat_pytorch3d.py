"""Against loops over each cloud's own points."""

import types

import pytest
import torch
from oracle import greedy

from torch_knn.compat.pytorch3d import (
    ball_query,
    chamfer_distance,
    knn_gather,
    knn_points,
    sample_farthest_points,
)
from torch_knn.diagnostics import force_path

LENGTHS = [7, 4, 9], [70, 2, 33]


def padded(lengths, width, device, fill=torch.nan):
    cloud = torch.randn(len(lengths), max(lengths), width, dtype=torch.float64)
    cloud[torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]] = fill
    return cloud.to(device).requires_grad_()


def lengths_on(device):
    return [torch.tensor(each, device=device) for each in LENGTHS]


def matrices(p1, p2, norm=2):
    for a, b, n, m in zip(p1, p2, *LENGTHS, strict=True):
        yield (a[:n, None] - b[:m]).abs().pow(norm).sum(-1)


@pytest.mark.parametrize("norm", [1, 2])
def test_knn_points_pads_with_zeros(device, norm):
    p1, p2 = (padded(each, 3, device) for each in LENGTHS)
    found = knn_points(p1, p2, *lengths_on(device), norm, 3, return_nn=True)
    dists, idx = torch.zeros_like(found.dists), torch.zeros_like(found.idx)
    for item, matrix in enumerate(matrices(p1, p2, norm)):
        values, columns = matrix.sort(1)
        n, k = values[:, :3].shape
        dists[item, :n, :k], idx[item, :n, :k] = values[:, :k], columns[:, :k]
        assert torch.equal(found.knn[item, :n, :k], p2[item][columns[:, :k]])
        assert found.knn[item, :, k:].eq(0).all()
    assert torch.equal(found.idx, idx)
    torch.testing.assert_close(found.dists, dists)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.square().sum(), (p1, p2)) for each in (found.dists, dists))
    )
    assert knn_points(p1, p2).knn is None


def test_knn_gather_zeroes_missing_columns(device):
    x, idx = torch.randn(2, 2, 5, device=device), torch.zeros(2, 1, 3, device=device).long()
    assert knn_gather(x, idx).ne(0).all(3).tolist() == [[[True, True, False]]] * 2
    assert knn_gather(x, idx, torch.tensor([1, 0])).ne(0).any(3).sum((1, 2)).tolist() == [1, 0]


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("width", "radius"), [(3, 2), (6, 3), (21, 7)])
@pytest.mark.parametrize("k", [5, 80])
@pytest.mark.parametrize("path", ["direct", "spatial"])
def test_ball_query_keeps_the_first_strictly_inside(device, dtype, width, radius, k, path):
    p1, p2 = (padded(each, width, device, fill=0).round().to(dtype) for each in LENGTHS)
    with force_path(path):
        found = ball_query(p1, p2, *lengths_on(device), k, radius)
    idx, dists = torch.full_like(found.idx, -1), torch.zeros_like(found.dists)
    assert any(matrix.eq(radius**2).any() for matrix in matrices(p1, p2))
    for item, matrix in enumerate(matrices(p1, p2)):
        for row, squares in enumerate(matrix):
            columns = (squares < radius**2).nonzero()[:k, 0]
            idx[item, row, : len(columns)], dists[item, row, : len(columns)] = (
                columns,
                squares[columns],
            )
    assert torch.equal(found.idx, idx)
    assert torch.equal(found.dists, dists)
    assert torch.equal(found.knn, p2[torch.arange(3)[:, None, None], idx] * (idx >= 0)[..., None])
    torch.testing.assert_close(
        *(torch.autograd.grad(each.sum(), (p1, p2)) for each in (found.dists, dists))
    )


def test_ball_query_excludes_a_point_at_any_radius(device):
    radii = (torch.arange(1, 100, dtype=torch.float64) / 100).to(device, torch.float32)
    for number, radius in enumerate(range(1, 100)):
        found = ball_query(radii.new_zeros(1, 1, 1), radii.view(1, -1, 1), radius=radius / 100)
        assert (found.idx >= 0).sum() == number


@pytest.mark.parametrize("k", [1, 32, 500])
@pytest.mark.parametrize("radius", [0.0, 0.05, 1.0])
def test_ball_query_finds_the_same_through_a_tree(device, k, radius):
    p2 = torch.randn(2, 9000, 3, device=device) * torch.rand(2, 9000, 1, device=device) ** 3
    p2[0] = p2[0, p2[0, :, 0].argsort()]
    results = []
    for path in ("direct", "spatial", "auto"):
        with force_path(path):
            results.append(ball_query(p2[:, ::9], p2, K=k, radius=radius).idx)
    assert all(torch.equal(results[0], other) for other in results[1:])
    assert results[0].ge(0).any() == (radius > 0)


@pytest.mark.parametrize("counts", [5, [3, 4, 0], torch.tensor([3, 4, 0])], ids=str)
def test_sample_farthest_points(device, counts):
    points, lengths = padded(LENGTHS[1], 3, device), lengths_on(device)[1]
    samples, indices = sample_farthest_points(points, lengths, counts)
    each = torch.as_tensor(counts).expand(3).tolist()
    for cloud, length, count, got in zip(points, lengths, each, indices, strict=True):
        expected = greedy(cloud, 0, max(each), torch.arange(70, device=device) < length)
        assert got.tolist() == expected[:count] + [-1] * (max(each) - count)
    plain = points[torch.arange(3)[:, None], indices].where(indices[..., None] >= 0, 0)
    assert torch.equal(samples, plain)
    assert torch.equal(*(torch.autograd.grad(each.sum(), points)[0] for each in (samples, plain)))
    starts = {int(sample_farthest_points(points, lengths, 1, True)[1][1]) for _ in range(40)}
    assert starts == {0, 1}
    with pytest.raises(ValueError, match="K must have one entry for each of 3 clouds"):
        sample_farthest_points(points, K=[1, 2])


def test_empty_clouds(device):
    p1, none = torch.randn(2, 4, 3, device=device), torch.empty(2, 0, 3, device=device)
    assert ball_query(p1, none, K=2).idx.eq(-1).all()
    assert ball_query(none, p1, K=2).knn.shape == (2, 0, 2, 3)
    assert knn_points(p1, none, K=2, return_nn=True).knn.eq(0).all()
    assert (
        chamfer_distance(p1, none)[0] == chamfer_distance(p1, none, point_reduction="max")[0] == 0
    )


@pytest.mark.parametrize("batch_reduction", ["mean", "sum", None])
@pytest.mark.parametrize("point_reduction", ["mean", "sum", "max"])
@pytest.mark.parametrize(("one_way", "norm", "abs_cosine"), [(False, 2, True), (True, 1, False)])
def test_chamfer_reductions(device, batch_reduction, point_reduction, one_way, norm, abs_cosine):
    x, y, x_normals, y_normals = (padded(each, 3, device) for each in LENGTHS * 2)
    weights = torch.tensor([0.5, 0, 2], dtype=torch.float64, device=device)
    reduce = getattr(torch, point_reduction)
    items = []
    for item, matrix in enumerate(matrices(x, y, norm)):
        own = x_normals[item, : len(matrix)], y_normals[item, : matrix.shape[1]]
        ways = []
        for table, (source, target) in [(matrix, own), (matrix.T, own[::-1])][: 2 - one_way]:
            least, nearest = table.min(1)
            cosines = torch.cosine_similarity(source, target[nearest])
            errors = 1 - (cosines.abs() if abs_cosine else cosines)
            ways.append(torch.stack([reduce(least), reduce(errors)]))
        items.append(torch.stack(ways).amax(0) if point_reduction == "max" else sum(ways))
    expected = torch.stack(items, 1) * weights
    if batch_reduction:
        expected = expected.sum(1) / (weights.sum() if batch_reduction == "mean" else 1)

    normals = () if point_reduction == "max" else (x_normals, y_normals)
    options = weights, batch_reduction, point_reduction, norm, one_way, abs_cosine
    losses = chamfer_distance(x, y, *lengths_on(device), *(normals or (None, None)), *options)
    assert (losses[1] is None) == (not normals)
    got = torch.stack([loss for loss in losses if loss is not None])
    torch.testing.assert_close(got, expected[: len(got)])
    torch.testing.assert_close(
        *(torch.autograd.grad(each.sum(), (x, y, *normals)) for each in (got, expected[: len(got)]))
    )


def test_chamfer_of_pointclouds_and_without_reduction(device):
    x, y = (padded(each, 3, device) for each in LENGTHS)
    clouds = [
        types.SimpleNamespace(
            points_padded=cloud.clone,
            num_points_per_cloud=lengths.clone,
            normals_padded=lambda: None,
        )
        for cloud, lengths in zip((x, y), lengths_on(device), strict=True)
    ]
    (of_x, of_y), normals = chamfer_distance(*clouds, batch_reduction=None, point_reduction=None)
    assert normals is None
    assert torch.equal(of_y, knn_points(y, x, *lengths_on(device)[::-1]).dists[..., 0])
    means = of_x.sum(1) / lengths_on(device)[0] + of_y.sum(1) / lengths_on(device)[1]
    torch.testing.assert_close(chamfer_distance(*clouds)[0], means.mean())
    assert chamfer_distance(*clouds, weights=torch.zeros(3, device=device))[0] == 0


@pytest.mark.parametrize("norm", [1, 2])
def test_chamfer_of_plain_clouds(device, norm):
    x, y = (torch.randn(3, size, 2, device=device, requires_grad=True) for size in (5, 8))
    costs = (x.unsqueeze(2) - y.unsqueeze(1)).abs().pow(norm).sum(3)
    losses = chamfer_distance(x, y, norm=norm)[0], costs.amin(1).mean() + costs.amin(2).mean()
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, (x, y))) for loss in losses))
    assert chamfer_distance(x[:, :0], y, norm=norm) == (0, None)


def test_a_nan_point_shows_in_the_loss(device):
    x = torch.randn(1, 5, 3, device=device)
    y = x.index_fill(1, torch.tensor([2], device=device), torch.nan)
    assert chamfer_distance(x, y)[0].isnan()
    for reduction in ("mean", "sum", "max"):
        assert chamfer_distance(x, y * torch.inf, point_reduction=reduction)[0].isnan()
    assert chamfer_distance(x, y * torch.nan, single_directional=True)[0].isnan()
    assert knn_points(y, x).dists.isnan().flatten().tolist() == [False, False, True, False, False]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: knn_points(x, x[:1]), "p1 and p2 must have shapes"),
        (lambda x: knn_points(x, x, norm=3), "norm must be 1 or 2, got 3"),
        (
            lambda x: knn_points(x, x, torch.tensor([1, 5])),
            r"lengths1 must be within .* at position 1",
        ),
        (lambda x: ball_query(x, x, None, torch.tensor([1])), r"lengths2 must .* shape \[2\]"),
        (lambda x: knn_points(x, x, [1, 2]), "lengths1 must be a tensor .* got list"),
        (lambda x: knn_points(x, x, K=-1), "K must be at least 0, got -1"),
        (lambda x: ball_query(x, x, radius=-1), "radius must be at least 0"),
        (lambda x: knn_gather(x, x[0].long()), "x and idx must have shapes"),
        (lambda x: chamfer_distance(x[0], x), r"x must be Pointclouds or .* got \[4, 3\]"),
        (lambda x: chamfer_distance(x, x, point_reduction=None), "batch_reduction must be None"),
        (lambda x: chamfer_distance(x, x, batch_reduction="max"), "batch_reduction must be"),
        (lambda x: chamfer_distance(x, x, x_normals=x, point_reduction="max"), "must be None"),
        (lambda x: chamfer_distance(x, x, y_normals=x[:, :2]), "y_normals must have a row"),
        (lambda x: chamfer_distance(x, x, weights=-torch.ones(2)), "weights must be at least 0"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.zeros(2, 4, 3))
