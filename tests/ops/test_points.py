"""farthest_points, to_edge_index and batch_to_ptr."""

import itertools
import math

import pytest
import torch
from oracle import greedy

import torch_knn
from torch_knn.diagnostics import force_path


@pytest.mark.sanitizer
@pytest.mark.parametrize(("rows", "width"), [(1, 2), (40, 1), (3000, 3), (60_000, 4)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.uint8])
@pytest.mark.usefixtures("several_threads")
def test_samples_are_the_greedy_choice(device, rows, width, dtype):
    # Small integers make every distance exact, and many of them equal.
    x = torch.randint(0, 9, (2, rows, width), device=device).to(dtype)
    mask = torch.rand(2, rows, device=device) < 0.8
    mask[:, 0] = True
    for item, eligible, got in zip(
        x, mask, torch_knn.farthest_points(x, 45, mask=mask), strict=True
    ):
        assert eligible[got[0]]
        assert got.tolist() == greedy(item.float(), int(got[0]), 45, eligible)


def cloud(kind, rows, width, device):
    x = torch.randn(rows, width, device=device)
    if kind == "uneven":
        return x * (3 * torch.randn(rows, 1, device=device)).exp()
    if kind == "copies":
        return x.round()
    return x * 1e19 if kind == "huge" else x


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("width", [1, 3, 6])
@pytest.mark.parametrize("path", ["direct", "spatial"])
def test_ragged_items_are_greedy_on_each_path(device, dtype, width, path):
    x = torch.randint(0, 20, (2500, width), device=device).to(dtype)
    x[::97, 0] = math.nan
    mask = torch.rand(2500, device=device) < 0.9
    mask[70:75] = False
    bounds = [3, 3, 40, 70, 75, 75, 76, 2400, 2490]
    with force_path(path):
        got = torch_knn.farthest_points(x, 90, torch.tensor(bounds, device=device), mask).tolist()
    rows, takes_part = torch.arange(2500), (mask & x[:, 0].isfinite()).cpu()
    for samples, (begin, end) in zip(got, itertools.pairwise(bounds), strict=True):
        eligible = (rows >= begin) & (rows < end) & takes_part
        if eligible.any():
            assert eligible[samples[0]]
            assert samples == greedy(x.float().cpu(), samples[0], 90, eligible)
        else:
            assert samples == [-1] * 90


@pytest.mark.parametrize("kind", ["gauss", "uneven", "copies", "huge"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("items", "rows", "width", "samples"),
    [(3, 1000, 2, 1001), (2, 9001, 3, 2000), (1, 5000, 7, 300), (1, 150_000, 3, 400)],
)
@pytest.mark.usefixtures("several_threads")
def test_buckets_change_no_sample(device, kind, dtype, items, rows, width, samples):
    x = cloud(kind, items * rows, width, device).view(items, rows, width).to(dtype)
    # Zeros change no distance, and take the rows past every short cut.
    expected = torch_knn.farthest_points(
        torch.nn.functional.pad(x, (0, 9 - width)), samples, seed=3
    )
    for path in ("auto", "spatial", "spatial"):
        with force_path(path):
            assert torch.equal(torch_knn.farthest_points(x, samples, seed=3), expected)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["uneven", "copies", "lattice"])
def test_a_large_item_among_small_ones_keeps_its_samples(kind):
    """Its rounds must choose among branches, too."""
    x = cloud(kind, 700_000, 3, "cuda")
    if kind == "lattice":
        x = torch.cartesian_prod(*[torch.arange(89.0, device=x.device)] * 3)[: len(x)]
    ptr = torch.tensor([0, 5, 5, 1500, 690_001, 690_040, len(x)], device=x.device)
    expected = torch_knn.farthest_points(torch.nn.functional.pad(x, (0, 6)), 2500, ptr, seed=3)
    for _ in range(3):
        assert torch.equal(torch_knn.farthest_points(x, 2500, ptr, seed=3), expected)


def test_ragged_items_and_non_finite_rows(device):
    x = torch.randint(0, 50, (100, 2), device=device).float()
    x[[20, 21, 50], 0] = torch.tensor([math.nan, math.inf, math.nan], device=device)
    bounds, rows = [5, 5, 50, 51, 54], torch.arange(100, device=device)
    got = torch_knn.farthest_points(x, 6, torch.tensor(bounds, device=device)).tolist()
    assert got[0] == got[2] == [-1] * 6
    for i in (1, 3):
        eligible = (rows >= bounds[i]) & (rows < bounds[i + 1]) & x.isfinite().all(1)
        assert eligible[got[i][0]]
        assert got[i] == greedy(x, got[i][0], 6, eligible)
    assert torch_knn.farthest_points(x[:0], 2).tolist() == [-1, -1]


def test_the_seed_chooses_the_first_sample_evenly(device):
    x = torch.randn(4, 3, device=device).expand(4000, 4, 3)
    first = torch_knn.farthest_points(x, 1, seed=1)
    assert first.equal(torch_knn.farthest_points(x, 1, seed=1))
    assert not first.equal(torch_knn.farthest_points(x, 1, seed=2))
    assert not torch_knn.farthest_points(x, 1).equal(torch_knn.farthest_points(x, 1))
    assert (first[:, 0].bincount() - 1000).abs().max() < 150


def test_without_a_random_start_the_first_eligible_row_leads(device):
    x = torch.randint(0, 50, (2, 40, 2), device=device).float()
    x[0, 0] = math.nan
    mask = torch.arange(40, device=device) != 1
    state = torch.get_rng_state()
    got = torch_knn.farthest_points(x, 5, mask=mask, random_start=False).tolist()
    assert got == [greedy(x[0], 2, 5, mask & x[0, :, 0].isfinite()), greedy(x[1], 0, 5, mask)]
    assert torch.get_rng_state().equal(state)


def test_edges(device):
    indices = torch.tensor([[[1, -1], [0, 1]], [[-1, -1], [-1, 0]]], device=device)
    assert torch_knn.to_edge_index(indices).tolist() == [[1, 0, 1, 2], [0, 1, 1, 3]]
    assert torch_knn.to_edge_index(indices.int(), 10).tolist() == [[1, 0, 1, 10], [0, 1, 1, 3]]
    assert torch_knn.to_edge_index((7 * indices[0]).clamp_min(-1)).tolist() == [
        [7, 0, 7],
        [0, 1, 1],
    ]
    assert torch_knn.to_edge_index(indices[:, :0]).shape == (2, 0)


@pytest.mark.parametrize(
    ("batch", "size", "expected"),
    [
        ([1, 1, 3], None, [0, 0, 2, 2, 3]),
        ([0, 0], 3, [0, 2, 2, 2]),
        ([], None, [0]),
        ([], 1, [0, 0]),
    ],
)
def test_offsets(device, batch, size, expected):
    batch = torch.tensor(batch, dtype=torch.int32, device=device)
    assert torch_knn.batch_to_ptr(batch, size).tolist() == expected


def graph_of_a_batch(x: torch.Tensor, batch: torch.Tensor):
    ptr = torch_knn.batch_to_ptr(batch)
    return torch_knn.to_edge_index(torch_knn.radius_graph(x, 1.0, 4, ptr=ptr).indices)


@pytest.mark.torch_version
@pytest.mark.parametrize("how", ["compile", pytest.param("script", marks=pytest.mark.torchscript)])
def test_a_graph_of_a_batch_converts(device, how):
    inputs = torch.randn(40, 2, device=device), torch.arange(40, device=device) // 25
    converted = (
        torch.compile(graph_of_a_batch, fullgraph=True, dynamic=True, backend="aot_eager")
        if how == "compile"
        else torch.jit.script(graph_of_a_batch)
    )
    assert converted(*inputs).equal(graph_of_a_batch(*inputs))
