"""Typed, scriptable wrappers of the UMAP operators."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_knn._tracing import register_result


class FuzzyGraph(NamedTuple):
    """Each undirected edge once: ends `[2, E]` and weights `[E]`. Padding has ends -1, weight 0."""

    edge_index: Tensor
    weights: Tensor


register_result(FuzzyGraph, "umap.FuzzyGraph")


def fuzzy_graph(
    distances: Tensor,
    indices: Tensor,
    local_connectivity: float = 1.0,
    set_op_mix_ratio: float = 1.0,
) -> FuzzyGraph:
    """UMAP's graph of `knn_graph`'s result `[n, k]`, in `n * k` slots.

    Each row must be in ascending order.
    The k columns stand for umap-learn's `n_neighbors = k + 1`. The weights are differentiable in
    the distances.

    Args:
        local_connectivity: How many neighbours at a positive distance a row holds fully.
        set_op_mix_ratio: From 1, the union of an edge's two directions, to 0, their intersection.
    """
    edge_index, weights = torch.ops.torch_knn.umap_fuzzy_graph(
        distances, indices, local_connectivity, set_op_mix_ratio
    )
    return FuzzyGraph(edge_index, weights)


def supervise(
    edge_index: Tensor,
    weights: Tensor,
    labels: Tensor,
    target_weight: float = 0.5,
    target_metric: str = "categorical",
) -> Tensor:
    """New weights, weaker between different `labels` `[n]`.

    Args:
        target_metric: `categorical` for integer classes, of which -1 is unknown; or `ordinal` for
            numbers, which weaken an edge more the more they differ.
    """
    result: Tensor = torch.ops.torch_knn.umap_supervise(
        edge_index, weights, labels, target_weight, target_metric
    )
    return result


def combine(
    edge_index: Tensor,
    weights: Tensor,
    other_edge_index: Tensor,
    other_weights: Tensor,
    n: int,
    operation: str = "intersection",
    other_share: float = 0.5,
    even_out: bool = False,
    absent_weight: float | None = None,
) -> FuzzyGraph:
    """Two graphs of the same `n` vertices as one, differentiable in both sets of weights.

    Args:
        operation: `intersection`, `union` or `difference`.
        other_share: How much the second graph counts, from 0 to 1. A union ignores it.
        even_out: Gives every vertex about the same total weight, as `fuzzy_graph` does.
        absent_weight: What an edge counts as in a graph that lacks it. By default half of that
            graph's lightest weight, as in umap-learn.
    """
    edges, combined = torch.ops.torch_knn.umap_combine(
        edge_index,
        weights,
        other_edge_index,
        other_weights,
        n,
        operation,
        other_share,
        even_out,
        absent_weight,
    )
    return FuzzyGraph(edges, combined)


def local_radii(distances: Tensor, edge_index: Tensor, weights: Tensor) -> Tensor:
    """The logarithm of each vertex's mean squared edge length; NaN if it has no edge of any length.

    `distances` `[n, k]` are those that `fuzzy_graph` made the graph of.
    """
    result: Tensor = torch.ops.torch_knn.umap_local_radii(distances, edge_index, weights)
    return result


def curve_parameters(min_dist: float = 0.1, spread: float = 1.0) -> tuple[float, float]:
    """The (a, b) by which embedded points are similar as `q = 1 / (1 + a * distance^(2b))`."""
    a, b = torch.ops.torch_knn.umap_curve_parameters(min_dist, spread)
    return a, b


def loss(
    embedding: Tensor,
    edge_index: Tensor,
    weights: Tensor,
    a: float,
    b: float,
    negative_sample_rate: int = 5,
    repulsion_strength: float = 1.0,
    seed: int | None = None,
) -> Tensor:
    """The weighted mean over edges of `-log q(edge) - repulsion_strength * sum log(1 - q(other))`.

    Each edge draws `negative_sample_rate` other rows of `embedding` `[n, c]`. The loss is
    differentiable in the embedding and in the weights. Without a seed, each call draws one.
    """
    result: Tensor = torch.ops.torch_knn.umap_loss(
        embedding, edge_index, weights, a, b, negative_sample_rate, repulsion_strength, seed
    )
    return result


def sample_edges(
    edge_index: Tensor, weights: Tensor, n_edges: int, seed: int | None = None
) -> Tensor:
    """Edges `[2, n_edges]`, drawn by weight and in either direction; -1 if no edge has weight."""
    result: Tensor = torch.ops.torch_knn.umap_sample_edges(edge_index, weights, n_edges, seed)
    return result


def edge_loss(
    head: Tensor,
    tail: Tensor,
    a: float,
    b: float,
    negative_sample_rate: int = 5,
    repulsion_strength: float = 1.0,
    seed: int | None = None,
) -> Tensor:
    """`loss` for sampled edges, from their ends' embeddings `[E, c]`, also the negatives."""
    result: Tensor = torch.ops.torch_knn.umap_edge_loss(
        head, tail, a, b, negative_sample_rate, repulsion_strength, seed
    )
    return result


def spectral_init(
    edge_index: Tensor, weights: Tensor, n: int, n_components: int = 2, seed: int = 0
) -> Tensor:
    """Starting positions from the graph's Laplacian, with disconnected components placed apart."""
    result: Tensor = torch.ops.torch_knn.umap_spectral_init(
        edge_index, weights, n, n_components, seed
    )
    return result


def optimize_layout(
    embedding: Tensor,
    edge_index: Tensor,
    weights: Tensor,
    a: float,
    b: float,
    n_epochs: int = 200,
    learning_rate: float = 1.0,
    negative_sample_rate: int = 5,
    repulsion_strength: float = 1.0,
    seed: int = 0,
    output_metric: str = "euclidean",
    radii: Tensor | None = None,
    dens_lambda: float = 2.0,
    dens_frac: float = 0.3,
    dens_var_shift: float = 0.1,
) -> Tensor:
    """The positions that UMAP's descent reaches from `embedding`, which is left as it is.

    Args:
        output_metric: `euclidean`; `haversine` for a sphere, where a position is the angle from the
            pole and the angle around it; or `hyperboloid`, where it leaves out the height.
        radii: The data's `local_radii`. With them this is densMAP, which the last three settings
            tune as they do in `UMAP`.
    """
    result: Tensor = torch.ops.torch_knn.umap_optimize_layout(
        embedding,
        edge_index,
        weights,
        a,
        b,
        n_epochs,
        learning_rate,
        negative_sample_rate,
        repulsion_strength,
        seed,
        output_metric,
        radii,
        dens_lambda,
        dens_frac,
        dens_var_shift,
    )
    return result


def equilibrium(
    anchor: Tensor,
    edge_index: Tensor,
    weights: Tensor,
    a: float,
    b: float,
    spring: float = 1.0,
    negative_sample_rate: int = 5,
    repulsion_strength: float = 1.0,
    tolerance: float | None = None,
    seed: int = 0,
) -> Tensor:
    """The layout `[n, c]` at which UMAP's forces balance a spring to `anchor`.

    It has first derivatives in `anchor` and `weights`. A solve that does not converge warns.

    Args:
        anchor: A fitted layout `[n, c]`, or the last training step's.
        edge_index: The graph's ends `[2, E]`, as `fuzzy_graph` gives them.
        weights: Its weights `[E]`.
        a: With `b`, the curve from `curve_parameters`.
        spring: How firmly each point is held. A weaker one lets the layout answer more to the
            weights, and takes more steps.
        negative_sample_rate: With `repulsion_strength`, scales the repulsion as in a fit.
        tolerance: The root mean square of the force that may be left on the points. By default
            1e-4, or 1e-11 in float64.
        seed: Chooses which points repel one another. Keep it the same in a training loop.
    """
    result: Tensor = torch.ops.torch_knn.umap_equilibrium(
        anchor,
        edge_index,
        weights,
        a,
        b,
        spring,
        negative_sample_rate,
        repulsion_strength,
        tolerance,
        seed,
    )
    return result


def embed(
    x: Tensor,
    n_neighbors: int = 15,
    n_components: int = 2,
    metric: str = "euclidean",
    min_dist: float = 0.1,
    spread: float = 1.0,
    anchor: Tensor | None = None,
    spring: float = 1.0,
    tolerance: float | None = None,
    seed: int = 0,
) -> Tensor:
    """UMAP of `x` `[n, d]` in one call, differentiable in `x` with its neighbours held fixed.

    It searches, builds the graph and returns its `equilibrium`, as `[n, n_components]`. The first
    settings are those of `UMAP`, and the last three those of `equilibrium`.

    Args:
        anchor: In a training loop, the last step's result, detached. Without it, an ordinary fit
            gives one, which counts as a constant.
    """
    result: Tensor = torch.ops.torch_knn.umap_embed(
        x, n_neighbors, n_components, metric, min_dist, spread, anchor, spring, tolerance, seed
    )
    return result


def transform(
    distances: Tensor,
    indices: Tensor,
    embedding: Tensor,
    a: float,
    b: float,
    residuals: Tensor | None = None,
) -> Tensor:
    """Positions for new rows, from `knn`'s result against the rows of a fitted `embedding`.

    They are continuous in the new rows, and differentiable in the distances. `residuals` are the
    embedding less this result for the fitted rows themselves; with them, those rows get their
    fitted positions.
    """
    result: Tensor = torch.ops.torch_knn.umap_transform(
        distances, indices, embedding, a, b, residuals
    )
    return result
