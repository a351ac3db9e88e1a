"""Neighbour lists by trying every image, and some crystals."""

import itertools
import math

import torch


def every_pair(x, r, cell=None, pbc=None):
    """Rows (i, j, *shift) in ascending order, and their vectors in float64."""
    x = x.detach().double().cpu()
    width = x.shape[1]
    cell = x.new_zeros(width, width) if cell is None else cell.detach().double().cpu()
    repeats = cell.any().expand(width) if pbc is None else pbc.cpu()
    cell = cell.where(repeats[:, None], 0)
    to_cells = torch.linalg.pinv(cell)
    nearest = -((x[None] - x[:, None]) @ to_cells).round().long() * repeats
    reach = [
        math.ceil(r * float(column.norm()) + 0.5) if does else 0
        for column, does in zip(to_cells.T, repeats, strict=True)
    ]
    rows, vectors = [], []
    for step in itertools.product(*(range(-most, most + 1) for most in reach)):
        shifts = nearest + torch.tensor(step)
        apart = x[None] - x[:, None] + shifts.double() @ cell
        is_self = torch.eye(len(x), dtype=torch.bool) & shifts.eq(0).all(2)
        is_pair = (apart.square().sum(2) < r * r) & ~is_self
        rows.append(torch.cat([is_pair.nonzero(), shifts[is_pair]], 1))
        vectors.append(apart[is_pair])
    return in_order(torch.cat(rows), torch.cat(vectors))


def in_order(rows, vectors):
    for column in reversed(range(rows.shape[1])):
        order = rows[:, column].argsort(stable=True)
        rows, vectors = rows[order], vectors[order]
    return rows, vectors


def rows_of(found):
    return torch.cat([found.i[:, None], found.j[:, None], found.shifts], 1)


def assert_pairs(found, rows, vectors, unit=1.0):
    assert found.i.diff().ge(0).all()
    assert found.count == len(rows)
    got_rows, got_vectors = in_order(rows_of(found), found.vectors.detach())
    assert torch.equal(got_rows.cpu(), rows.cpu())
    tolerance = 1e-9 if got_vectors.dtype == torch.float64 else 1e-7
    torch.testing.assert_close(
        got_vectors.double().cpu(), vectors.cpu(), rtol=tolerance, atol=1e-9 * unit
    )


def hexagonal(a, c):
    return [[a, 0, 0], [-a / 2, a * math.sqrt(3) / 2, 0], [0, 0, c]]


def face_centred(a):
    return [[0, a / 2, a / 2], [a / 2, 0, a / 2], [a / 2, a / 2, 0]]


def quartz_sites():
    u, (x, y, z) = 0.4697, (0.4135, 0.2669, 0.1191)
    silicon = [[u, 0, 0], [0, u, 2 / 3], [-u, -u, 1 / 3]]
    oxygen = [[x, y, z], [-y, x - y, z + 2 / 3], [y - x, -x, z + 1 / 3]]
    return silicon + oxygen + [[y, x, 2 / 3 - z], [x - y, -y, -z], [-x, y - x, 1 / 3 - z]]


# Lattice vectors in ångströms, and sites as fractions of them.
CRYSTALS = {
    "copper": (face_centred(3.615), [[0, 0, 0]]),
    "silicon": (face_centred(5.431), [[0, 0, 0], [0.25, 0.25, 0.25]]),
    "rock salt": (face_centred(5.640), [[0, 0, 0], [0.5, 0.5, 0.5]]),
    "magnesium": (hexagonal(3.209, 5.211), [[1 / 3, 2 / 3, 0.25], [2 / 3, 1 / 3, 0.75]]),
    "graphite": (
        hexagonal(2.464, 6.711),
        [[0, 0, 0.25], [0, 0, 0.75], [1 / 3, 2 / 3, 0.25], [2 / 3, 1 / 3, 0.75]],
    ),
    "quartz": (hexagonal(4.916, 5.405), quartz_sites()),
}


def crystal(name, repeats=1):
    cell, sites = (torch.tensor(part, dtype=torch.float64) for part in CRYSTALS[name])
    corners = torch.cartesian_prod(*[torch.arange(repeats)] * 3)
    return (corners[:, None] + sites).flatten(0, 1) @ cell, repeats * cell
