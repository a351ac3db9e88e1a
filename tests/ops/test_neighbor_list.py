import itertools
import math

import pytest
import torch
from atom_oracle import CRYSTALS, assert_pairs, crystal, every_pair, in_order, rows_of
from devices import on_cuda

from torch_knn import NeighborList, diagnostics, neighbor_list, range_search

DTYPES = [torch.float32, torch.float64]


@pytest.fixture(params=["cpu", on_cuda("cuda-auto"), on_cuda("cuda-direct")])
def device(request):
    """On a GPU, a warp takes each of a few atoms, and on the direct path a thread does."""
    device, _, path = request.param.partition("-")
    with diagnostics.force_path(path or "auto"):
        yield device


def skewed_cell(side, width, device, dtype=torch.float64):
    return (side * (torch.eye(width) + 0.2 * torch.randn(width, width))).to(device, dtype)


def scattered(count, cell, cells_away=0):
    fractions = torch.rand(count, len(cell)) + torch.randint(
        -cells_away, cells_away + 1, (count, len(cell))
    )
    return fractions.to(cell) @ cell


def batch_of_systems(device, dtype=torch.float64):
    """Unlike in size, cell and periodic axes. The empty one has a zero cell."""
    sizes, sides = [3, 0, 1, 90, 17, 40], [2.0, 3.0, 1.1, 9.0, 4.0, 300.0]
    cells = torch.stack([skewed_cell(side, 3, device, dtype) for side in sides])
    parts = [scattered(size, cell, 1) for size, cell in zip(sizes, cells, strict=True)]
    parts[-1] = parts[-1] / 100
    cells[1] = 0
    x, ptr = torch.cat(parts), torch.tensor([0, *sizes], device=device).cumsum(0)
    pbc = torch.tensor([[1, 1, 1], [1, 1, 1], [1, 1, 1], [1, 0, 1], [0, 0, 0], [1, 1, 1]])
    return x, ptr, cells, pbc.bool().to(device)


def pairs_of_systems(x, r, ptr, cells, pbc):
    rows, vectors = [], []
    for (begin, end), cell, axes in zip(itertools.pairwise(ptr.tolist()), cells, pbc, strict=True):
        own_rows, own_vectors = every_pair(x[begin:end], r, cell, axes)
        own_rows[:, :2] += begin
        rows.append(own_rows)
        vectors.append(own_vectors)
    return torch.cat(rows), torch.cat(vectors)


def mirrored(rows):
    return torch.cat([rows[:, [1, 0]], -rows[:, 2:]], 1)


def nearest_of(rows, vectors, k):
    """Rows come in the order that breaks ties."""
    squares = vectors.square().sum(1)
    kept = torch.zeros(len(rows), dtype=torch.bool)
    for atom in rows[:, 0].unique():
        own = (rows[:, 0] == atom).nonzero()[:, 0]
        kept[own[squares[own].argsort(stable=True)[:k]]] = True
    return rows[kept], vectors[kept]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("count", "side"), [(1, 0.8), (7, 1.9), (60, 5.0), (250, 14.0)])
@pytest.mark.parametrize("is_skewed", [False, True])
@pytest.mark.parametrize(
    "axes",
    [axes for width in (1, 2, 3) for axes in itertools.product([True, False], repeat=width)],
    ids=str,
)
def test_every_image_is_found(device, dtype, count, side, is_skewed, axes):
    width, pbc = len(axes), torch.tensor(axes, device=device)
    cell = skewed_cell(side, width, device, dtype)
    cell = cell if is_skewed else torch.linalg.qr(cell.cpu()).Q.to(device) * side
    x = scattered(count, cell, cells_away=3 * all(axes))
    assert_pairs(neighbor_list(x, 2.5, cell=cell, pbc=pbc), *every_pair(x, 2.5, cell, pbc))


@pytest.mark.parametrize("name", CRYSTALS)
@pytest.mark.parametrize("repeats", [1, 7])
@pytest.mark.parametrize("axes", [(True, True, True), (True, True, False)], ids=str)
def test_crystals_have_the_pairs_that_vesin_finds(device, name, repeats, axes):
    vesin = pytest.importorskip("vesin")
    x, cell = crystal(name, repeats)
    peer = vesin.NeighborList(cutoff=6.0, full_list=True)
    *parts, vectors = peer.compute(x.numpy(), cell.numpy(), list(axes), "ijSD")
    rows = torch.column_stack([torch.from_numpy(part.astype("int64")) for part in parts])
    pbc = torch.tensor(axes, device=device)
    found = neighbor_list(x.to(device), 6.0, cell=cell.to(device), pbc=pbc)
    assert_pairs(found, *in_order(rows, torch.from_numpy(vectors)))


@pytest.mark.parametrize(
    ("name", "r", "counts"), [("copper", 3, [12]), ("silicon", 3, [4]), ("quartz", 2, [2, 4])]
)
def test_crystals_have_their_coordination(device, name, r, counts):
    x, cell = (part.to(device) for part in crystal(name, 2))
    assert neighbor_list(x, r, cell=cell).i.bincount().unique().tolist() == counts


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_cutoff_is_strict_and_copies_are_neighbours(device, dtype):
    cell = 2.5 * torch.eye(3, device=device, dtype=dtype)
    x = torch.tensor([[0.0, 0, 0], [5, -2.5, 0]], device=device, dtype=dtype)
    assert neighbor_list(x[:1], 2.5, cell=cell).count == 0
    assert neighbor_list(x[:1], math.nextafter(2.5, 3), cell=cell).count == 6
    assert neighbor_list(x, 0.0, cell=cell).count == 0
    assert rows_of(neighbor_list(x, 1e-30, cell=cell)).tolist() == [
        [0, 1, -2, 1, 0],
        [1, 0, 2, -1, 0],
    ]
    assert_pairs(neighbor_list(x, 5.0, cell=cell), *every_pair(x, 5.0, cell))


@pytest.mark.parametrize("origin", [0.0, 300.0, 1e6])
@pytest.mark.parametrize("unit", [2.0**-80, 2.0**-30, 1.0, 2.0**40, 2.0**140])
def test_pairs_that_float32_cannot_tell_from_the_cutoff(device, origin, unit):
    """Lone pairs, each a little nearer or farther than r."""
    options = {"dtype": torch.float64, "device": device}
    first = origin + 7 * torch.cartesian_prod(*[torch.arange(12, **options)] * 3)
    first += torch.rand_like(first)
    excess = (
        torch.logspace(-8, -1, len(first), **options) * torch.randn(len(first), **options).sign()
    )
    second = first + torch.nn.functional.normalize(torch.randn_like(first)) * (1 + excess[:, None])
    found = neighbor_list(torch.cat([first, second]) * unit, unit)
    near = (excess < 0).nonzero().squeeze(1)
    assert found.i.equal(torch.cat([near, near + len(first)]))
    assert found.j.equal(torch.cat([near + len(first), near]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_unlike_systems_share_a_call(device, dtype):
    x, *systems = batch_of_systems(device, dtype)
    assert_pairs(neighbor_list(x, 2.5, *systems), *pairs_of_systems(x, 2.5, *systems))
    ptr, cells, pbc = systems
    found = neighbor_list(x, 2.5, ptr.int(), cells[3].mT.contiguous().mT, pbc[3])
    assert_pairs(found, *pairs_of_systems(x, 2.5, ptr, [cells[3]] * 6, [pbc[3]] * 6))


@pytest.mark.parametrize(
    "mixing",
    [
        [[1, 0, 0], [30, 1, 0], [0, 30, 1]],
        [[1, 0, 0], [7, 1, 0], [-5, 9, 1]],
        [[9, -4, 0], [-2, 1, 0], [-7, 3, 1]],  # They add up to a short vector.
        [[5, 8, 0], [8, 13, 0], [0, 0, -1]],
    ],
    ids=str,
)
@pytest.mark.parametrize("side", [1.3, 9.0])
@pytest.mark.parametrize("is_slab", [False, True])
def test_every_cell_of_a_lattice_gives_its_pairs(device, mixing, side, is_slab):
    cell, mixing = skewed_cell(side, 3, device), torch.tensor(mixing, dtype=torch.float64)
    x, pbc = scattered(40, cell, 2), torch.tensor([True, True, not is_slab], device=device)
    rows, vectors = every_pair(x, 3.0, cell, pbc)
    rows[:, 2:] = (rows[:, 2:].double() @ mixing.inverse()).round().long()
    rows, vectors = in_order(rows, vectors)
    skewed = mixing.to(device) @ cell
    assert_pairs(neighbor_list(x, 3.0, cell=skewed, pbc=pbc), rows, vectors)
    is_kept = [(i, *[0] * 3) < (j, *shift) for i, j, *shift in rows.tolist()]
    half = neighbor_list(x, 3.0, cell=skewed, pbc=pbc, half=True)
    assert_pairs(half, rows[is_kept], vectors[is_kept])


@pytest.mark.parametrize("k", [1025, 3000, 8000, 10**9])
def test_a_very_large_k_cuts_through_ties(device, k):
    x, cell = torch.zeros(2, 3, device=device), torch.eye(3, device=device)
    rows, vectors = every_pair(x, 10.0, cell)
    assert len(rows) > 2 * 8000
    assert_pairs(neighbor_list(x, 10.0, cell=cell, k=k), *nearest_of(rows, vectors, k))


@pytest.mark.parametrize("filler", [0.0, math.nan])
def test_the_vector_of_an_open_axis_is_not_read(device, filler):
    cell, pbc = skewed_cell(4, 3, device), torch.tensor([True, False, True], device=device)
    x = scattered(50, cell)
    expected = every_pair(x, 3.0, cell, pbc)
    cell[1] = filler
    assert_pairs(neighbor_list(x, 3.0, cell=cell, pbc=pbc), *expected)


@pytest.mark.parametrize("unit", [1e-10, 1.0, 1e9])
def test_float32_keeps_its_digits_far_from_the_cell_and_in_any_unit(device, unit):
    cell = skewed_cell(6 * unit, 3, device, torch.float32)
    x = scattered(80, cell, cells_away=2000)
    found, (rows, vectors) = neighbor_list(x, 3 * unit, cell=cell), every_pair(x, 3 * unit, cell)
    assert_pairs(found, rows, vectors, unit)


@pytest.mark.parametrize("r", [1e-14, 0.3, 1e30, math.inf])
def test_open_space_has_no_bounds(device, r):
    x = torch.randn(200, 3, dtype=torch.float64, device=device)
    x[:50] += 1e13
    x[50:60] *= 1e25
    x[60:70] = x[45:55]
    assert_pairs(neighbor_list(x, r), *every_pair(x, r))


@pytest.mark.parametrize("kind", ["sheet", "line", "clumps", "outlier"])
@pytest.mark.usefixtures("several_threads")
def test_lopsided_clouds_repeat_and_equal_a_range_search(device, kind):
    x = torch.rand(60_000, 3, dtype=torch.float64, device=device)
    x *= x.new_tensor({"sheet": [0, 150, 150], "line": [0, 0, 9000]}.get(kind, [40, 40, 40]))
    if kind == "clumps":
        x[:1500] /= 30
    x[-1] += 1e9 * (kind == "outlier")
    offsets, _, indices = range_search(x, x, 1.0)
    rows = torch.stack([torch.repeat_interleave(offsets.diff()), indices], 1)
    rows = torch.nn.functional.pad(rows[rows[:, 0] != rows[:, 1]], (0, 3))
    found = neighbor_list(x, 1.0)
    assert_pairs(found, *in_order(rows, x[rows[:, 1]] - x[rows[:, 0]]))
    torch.set_num_threads(1)
    for _ in range(3):
        assert all(map(torch.equal, neighbor_list(x, 1.0), found))


@pytest.mark.sanitizer
@pytest.mark.parametrize("k", [None, 0, 1, 12, 128, 150, 300, 10**12])
@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("is_tied", [False, True])
def test_the_nearest_and_half_lists(device, k, half, is_tied):
    x, ptr, cells, pbc = batch_of_systems(device)
    if is_tied:
        x, cells = (2 * x).round() / 2, (4 * cells).round() / 4
    rows, vectors = pairs_of_systems(x, 4.5, ptr, cells, pbc)
    assert rows[:, 0].bincount().max() > 150
    found = neighbor_list(x, 4.5, ptr, cells, pbc, k, half)
    rows, vectors = nearest_of(rows, vectors, k)
    if half:
        chosen = set(map(tuple, rows.tolist()))
        kept = [
            tuple(other) not in chosen or (row[0], *other[2:]) < (other[0], *row[2:])
            for row, other in zip(rows.tolist(), mirrored(rows).tolist(), strict=True)
        ]
        kept = torch.tensor(kept, dtype=torch.bool)
        rows, vectors = rows[kept], vectors[kept]
    assert_pairs(found, rows, vectors)


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_capacity_pads_and_shows_an_overflow(device, dtype):
    x, *systems = batch_of_systems(device, dtype)
    whole = neighbor_list(x, 2.5, *systems)
    count = int(whole.count)
    for capacity in (0, 1, count - 1, count, count + 70):
        found = neighbor_list(x, 2.5, *systems, capacity=capacity)
        assert found.count == count
        assert len(found.i) == capacity
        assert torch.equal(rows_of(found)[:count], rows_of(whole)[:capacity])
        if capacity < count:
            assert found.vectors.isnan().all()
        else:
            assert torch.equal(found.vectors[:count], whole.vectors)
            assert found.vectors[count:].eq(0).all()
            assert rows_of(found)[count:].tolist() == [[-1, -1, 0, 0, 0]] * (capacity - count)


def test_empty_input_and_dtypes(device):
    cell = torch.eye(2, device=device)
    for ptr in (None, torch.tensor([0], device=device), torch.tensor([0, 0], device=device)):
        found = neighbor_list(cell[:0], 1.0, ptr, cell)
        assert [part.shape for part in found] == [(0,), (0,), (0, 2), (0, 2), ()]
        assert neighbor_list(cell[:0], 1.0, ptr, cell, capacity=2).i.tolist() == [-1, -1]
    dtypes = [part.dtype for part in neighbor_list(cell.bfloat16(), 2.0)]
    assert dtypes == [torch.int64, torch.int64, torch.int32, torch.float32, torch.int64]
    assert neighbor_list(cell, 2.0, cell=cell.double()).vectors.dtype == torch.float64


@pytest.mark.parametrize("cells", ["none", "shared", "each"])
@pytest.mark.parametrize("capacity", [None, 150])
def test_derivatives_of_every_kind(device, cells, capacity):
    cell = torch.stack([skewed_cell(side, 3, device) for side in (2.4, 3.0)])
    x, ptr = scattered(7, cell[0]), torch.tensor([0, 3, 7], device=device)
    inputs = {"none": [x], "shared": [x, cell[0]], "each": [x, cell]}[cells]
    inputs = [part.clone().requires_grad_() for part in inputs]

    def energies(x, cell=None):
        found = neighbor_list(x, 2.7, ptr, cell, capacity=capacity)
        assert 0 < found.count <= 150
        return found.vectors.sin().prod(1)

    assert torch.autograd.gradcheck(
        energies, inputs, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(energies, inputs, check_fwd_over_rev=True)


def energy_of(vectors):
    return (-vectors.square().sum(1)).exp().sum()


def test_forces_and_stresses_equal_the_formula_s(device):
    x, ptr, cells, pbc = batch_of_systems(device)
    inputs = x.requires_grad_(), cells.requires_grad_()
    found = neighbor_list(x, 2.5, ptr, cells, pbc)
    of_pairs = cells[torch.bucketize(found.i, ptr, right=True) - 1]
    plain = x[found.j] - x[found.i] + (found.shifts[:, None].double() @ of_pairs)[:, 0]
    got = torch.autograd.grad(energy_of(found.vectors), inputs)
    torch.testing.assert_close(got, torch.autograd.grad(energy_of(plain), inputs))
    padded = neighbor_list(x, 2.5, ptr, cells, pbc, capacity=len(plain) + 9)
    lengths = padded.vectors.square().sum(1).sqrt()  # Its derivative is NaN at padding.
    with torch.no_grad():
        x += 1
    torch.testing.assert_close(torch.autograd.grad((-lengths.square()).exp().sum(), inputs), got)


def with_value(tensor, place, value):
    tensor = tensor.clone()
    tensor[place] = value
    return tensor


X, CELLS, PTR = torch.rand(6, 3), torch.eye(3).repeat(2, 1, 1), torch.tensor([0, 2, 6])
DEPENDENT = torch.tensor([[0.1, 0.2, 0.7], [0.3, 0.9, 0.1], [0.4, 1.1, 0.8]])
BAD_VALUES = [
    ({"x": with_value(X, (slice(3, 5), 1), math.nan)}, "x must be finite, .* in row 3"),
    ({"x": with_value(X, (5, 0), math.inf), "cell": None}, "x must be finite, .* in row 5"),
    ({"x": with_value(X, (4, 2), 1e7)}, "x must lie within 1000000 cells .* row 4"),
    ({"cell": with_value(CELLS, (1, 2), 0)}, "cell must not be singular, .* in system 1"),
    ({"cell": DEPENDENT, "ptr": None}, "cell must not be singular"),
    ({"cell": with_value(CELLS, (0, 1, 1), math.nan)}, "cell must be finite, .* in system 0"),
    ({"cell": CELLS * 1e-10}, "r must reach at most 1000000 images"),
    ({"r": math.inf}, "r must reach at most"),
    ({"ptr": torch.tensor([0, 7, 6])}, r"ptr must be non-decreasing and within \[0, 6\], got 0"),
    ({"ptr": torch.tensor([0, 2, 5])}, "ptr must start at 0 and end at 6, .* atom 5"),
    ({"ptr": torch.tensor([1, 2, 6])}, "ptr must start at 0 and end at 6, .* atom 0"),
    ({"ptr": torch.arange(6) // 3, "cell": None}, "batch_to_ptr makes offsets"),
    ({"ptr": torch.tensor([0]), "cell": None}, "ptr must start at 0 and end at 6"),
    ({"ptr": torch.tensor([-(2**40), 2, 6])}, "ptr must be non-decreasing"),
]
BAD_ARGUMENTS = [
    ({"x": X[None]}, r"x must have shape \[atoms, d\], got \[1, 6, 3\]"),
    ({"x": torch.rand(6, 4)}, "x must have 1 to 3 columns, got 4"),
    ({"x": X.long()}, "x must be float32"),
    ({"r": -1.0}, "r must be at least 0, got -1"),
    ({"r": math.nan}, "r must be at least 0, got nan"),
    ({"cell": CELLS[:1]}, r"cell must have shape .* B = 2\), got \[1, 3, 3\]"),
    ({"cell": torch.ones(3)}, r"cell must have shape \[d, d\]"),
    ({"cell": CELLS.long()}, "cell must be float32"),
    ({"pbc": torch.ones(3)}, "pbc must be bool, got Float"),
    ({"pbc": torch.ones(2).bool()}, r"pbc must have shape \[d\]"),
    ({"pbc": torch.ones(3).bool(), "cell": None}, "pbc needs cell"),
    ({"ptr": PTR.float()}, "ptr must be int64 or int32"),
    ({"k": -1}, "k must be at least 0, got -1"),
    ({"capacity": -1}, "capacity must be at least 0, got -1"),
]


def call_with(changes, device):
    arguments = {"x": X, "r": 1.0, "ptr": PTR, "cell": CELLS} | changes
    moved = {name: v.to(device) if torch.is_tensor(v) else v for name, v in arguments.items()}
    return NeighborList(*torch.ops.torch_knn.neighbor_list(**moved))


@pytest.mark.parametrize(("changes", "message"), BAD_VALUES + BAD_ARGUMENTS)
def test_bad_input_is_named(device, changes, message):
    with pytest.raises(RuntimeError, match=message):
        call_with(changes, device)


@pytest.mark.parametrize(("changes", "message"), BAD_VALUES)
def test_bad_values_show_with_a_capacity(device, changes, message):
    if device == "cpu":
        with pytest.raises(RuntimeError, match=message):
            call_with(changes | {"capacity": 500}, device)
        return
    found = call_with(changes | {"capacity": 500}, device)
    assert found.count == -1
    assert found.vectors.isnan().all()
    assert rows_of(found).eq(0).all()


@pytest.mark.cuda
def test_a_capacity_lets_a_cuda_graph_hold_forces():
    x, *systems = batch_of_systems("cuda")
    x.requires_grad_()

    def forces():
        found = neighbor_list(x, 2.5, *systems, k=40, capacity=6000)
        return torch.autograd.grad(energy_of(found.vectors), x)[0]

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        forces()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        captured = forces()
    with torch.no_grad():
        x += torch.randn_like(x)
    graph.replay()
    assert torch.equal(captured, forces())
