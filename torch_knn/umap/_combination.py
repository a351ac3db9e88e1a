"""The operators `*`, `+` and `-`: one layout from two models' graphs of the same rows."""

import torch
from torch import Tensor

from torch_knn.neighbors import gather_neighbors
from torch_knn.umap._layout import lay_out
from torch_knn.umap._options import OUTPUT_METRICS, Options
from torch_knn.umap._sphere import as_positions, wrapped
from torch_knn.umap._strays import strays_of
from torch_knn.umap.functional import FuzzyGraph, combine, spectral_init

# Of an edge that one of the two lacks. A greater one blurs their intersection.
_ABSENT_WEIGHT = 1e-8


def with_copies_linked(edges: FuzzyGraph, is_vertex: Tensor, k: int, seed: int) -> FuzzyGraph:
    """For edges `among_rows`: each copy gets about k others of its kind, in place of its original.

    A category of many copies then holds together as a cluster does, and has no hub.
    """
    originals, rows = edges.edge_index.long()
    is_copy = ~gather_neighbors(is_vertex, rows[:, None], True)[:, 0]
    hubs = originals[is_copy].unique()
    members, kinds = torch.cat([hubs, rows[is_copy]]), torch.cat([hubs, originals[is_copy]])
    generator, chains = torch.Generator(rows.device).manual_seed(seed), []
    for _ in range(max(1, k // 2)):
        order = torch.randperm(len(members), generator=generator, device=rows.device)
        order = order[kinds[order].argsort(stable=True)]
        pairs = torch.stack([order[:-1], order[1:]])
        chains.append(members[pairs[:, kinds[pairs[0]] == kinds[pairs[1]]]].sort(0).values)
    keys = torch.cat([heads * len(is_vertex) + tails for heads, tails in chains]).unique()
    links = torch.stack([keys // len(is_vertex), keys % len(is_vertex)])
    return FuzzyGraph(
        torch.cat([edges.edge_index[:, ~is_copy].long(), links], 1),
        torch.cat([edges.weights[~is_copy], edges.weights.new_ones(len(keys))]),
    )


def lay_out_both(
    first: FuzzyGraph, second: FuzzyGraph, n: int, operation: str, options: Options, seed: int
) -> tuple[FuzzyGraph, Tensor]:
    """The combined graph, and its positions."""
    evens, space = operation != "difference", OUTPUT_METRICS[options.output_metric]
    edges = combine(*first, *second, n, operation, even_out=evens, absent_weight=_ABSENT_WEIGHT)
    start = spectral_init(*edges, n, int(options.n_components), seed)
    start = wrapped(start) if space == "haversine" else start
    return edges, as_positions(lay_out(start, edges, strays_of(edges, n), options, seed), space)
