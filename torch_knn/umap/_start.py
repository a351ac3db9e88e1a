"""Where the layout starts: the `init` parameter."""

import torch
from torch import Tensor

from torch_knn._inputs import read_rows
from torch_knn._sparse_rows import assembled, multiply, take_rows
from torch_knn.umap._axes import principal_axes
from torch_knn.umap._graph import TrainingGraph
from torch_knn.umap._options import Options
from torch_knn.umap.functional import FuzzyGraph, spectral_init

# The others are umap-learn's ways to the same end.
SPECTRAL = ("spectral", "auto", "tswspectral", "recursive")
_NAMES = (*SPECTRAL, "pca", "random")
# The forces act over distances of about 1, and a start this wide suits them.
_EXTENT = 10.0


def read_start(options: Options, n: int, device: torch.device) -> str | Tensor:
    if not isinstance(options.init, str):
        start = read_rows(options.init, device, "init").detach()
        if start.shape != (n, options.n_components):
            raise ValueError(
                f"init must have shape [{n}, {options.n_components}], got {list(start.shape)}"
            )
        return start
    if options.init not in _NAMES:
        raise ValueError(f"init must be an array or one of {_NAMES}, got {options.init!r}")
    if options.init == "pca" and options.metric == "precomputed":
        raise ValueError("init='pca' needs features, which metric='precomputed' does not give")
    return "spectral" if options.init in SPECTRAL else options.init


def _extent(points: Tensor) -> float:
    least, greatest = points.double().aminmax(dim=0)
    return float((greatest - least).max())


def _fitted_to_extent(points: Tensor) -> Tensor:
    centred = points.double() - points.double().mean(0)
    return (centred * (_EXTENT / (_extent(points) or 1))).float()


def _is_flat(points: Tensor) -> bool:
    """Whether they lie in a line or plane, which no force would take them out of."""
    centred = points.double() - points.double().mean(0)
    spreads = torch.linalg.eigvalsh(centred.T @ centred)
    return len(points) > points.shape[1] and bool(spreads[0] <= 1e-12 * spreads[-1])


def _principal_coordinates(rows: Tensor, width: int, generator: torch.Generator) -> Tensor:
    if rows.is_sparse:
        # Columns that no row has play no part. As in umap-learn, the rows are not centred.
        owners, columns = rows.indices()
        used, columns = columns.unique(return_inverse=True)
        values = rows.values().double()
        rows = assembled(
            torch.stack([owners, columns]),
            values / values.norm().clamp_min(1e-300),
            (len(rows), max(len(used), 1)),
        )
    else:
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
        rows = rows - rows[0]
        rows /= float(rows.abs().max()) or 1
        rows -= rows.mean(0)
    scores = multiply(rows, principal_axes(rows, width, generator))
    return torch.nn.functional.pad(scores, (0, width - scores.shape[1]))


def _noise(
    count: int, width: int, device: torch.device, seed: int
) -> tuple[Tensor, torch.Generator]:
    generator = torch.Generator(device).manual_seed(seed)
    noise = torch.rand(count, width, generator=generator, device=device, dtype=torch.float32) - 0.5
    return noise, generator


def placed_start(
    start: str | Tensor, edges: FuzzyGraph, count: int, width: int, seed: int
) -> Tensor:
    """For any start but "pca". An array has one row a vertex, as the result has."""
    if count == 0 or (isinstance(start, str) and start == "spectral"):
        return spectral_init(*edges, count, width, seed)
    noise, _ = _noise(count, width, edges.weights.device, seed)
    if isinstance(start, str):
        return _EXTENT * noise
    # An earlier embedding stays as it is, so that a fit can go on from it.
    is_suitable = _EXTENT / 10 <= _extent(start) <= _EXTENT * 10
    is_suitable &= float(start.abs().max()) <= _EXTENT * 100
    positions = start.float() if is_suitable else _fitted_to_extent(start)
    return positions + noise / 1e2 if _is_flat(positions) else positions


def start_positions(start: str | Tensor, graph: TrainingGraph, width: int, seed: int) -> Tensor:
    """One row a vertex."""
    count = len(graph.rows)
    if isinstance(start, Tensor):
        return placed_start(start[graph.rows], graph.edges, count, width, seed)
    if start != "pca" or count == 0:
        return placed_start(start, graph.edges, count, width, seed)
    noise, generator = _noise(count, width, graph.rows.device, seed)
    scores = _principal_coordinates(take_rows(graph.data, graph.rows), width, generator)
    # The noise opens the axes that the data lacks.
    return _fitted_to_extent(scores) + noise / 1e4
