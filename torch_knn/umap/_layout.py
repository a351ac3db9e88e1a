"""From a start and a graph to the fitted positions, and their local radii."""

import torch
from torch import Tensor

from torch_knn.neighbors import knn_graph
from torch_knn.umap._options import OUTPUT_METRICS, Options, curve_of
from torch_knn.umap._sphere import as_points
from torch_knn.umap._strays import spread_around
from torch_knn.umap.functional import FuzzyGraph, fuzzy_graph, local_radii, optimize_layout

# An update goes on from a finished layout, which a full rate would shake apart. Its rate is half
# the share of the rows that are new, up to this.
_MOST_UPDATE_RATE = 0.25


def default_epochs(vertices: int, is_densmap: bool = False) -> int:
    """Small data is cheap, and gains from a longer descent."""
    return (500 if vertices <= 10_000 else 200) + 200 * is_densmap


def lay_out(
    start: Tensor,
    edges: FuzzyGraph,
    is_stray: Tensor,
    options: Options,
    seed: int,
    radii: Tensor | None = None,
    new_share: float | None = None,
) -> Tensor:
    """The vertices `as_points`. With `radii` it is densMAP, and with `new_share` an update."""
    curve, space, epochs = (
        curve_of(options),
        OUTPUT_METRICS[options.output_metric],
        options.n_epochs,
    )
    # Asked now, so that the host need not wait for the layout.
    has_strays = bool(is_stray.any())
    positions = optimize_layout(
        start,
        *edges,
        *curve,
        default_epochs(len(start), radii is not None) if epochs is None else int(epochs),
        float(options.learning_rate)
        * (1 if new_share is None else min(new_share / 2, _MOST_UPDATE_RATE)),
        int(options.negative_sample_rate),
        float(options.repulsion_strength),
        seed,
        space,
        radii,
        float(options.dens_lambda),
        float(options.dens_frac),
        float(options.dens_var_shift),
    )
    points = as_points(positions, space)
    if has_strays:
        points = spread_around(points, is_stray, *curve)
    return torch.nn.functional.normalize(points) if has_strays and space == "haversine" else points


def radii_in(layout: Tensor, k: int) -> Tensor:
    """From the layout's own neighbours."""
    found = knn_graph(layout, k, method="auto")
    return local_radii(found.distances, *fuzzy_graph(*found))
