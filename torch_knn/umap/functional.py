"""Typed, scriptable wrappers of the UMAP operators."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_knn._tracing import register_result


class FuzzyGraph(NamedTuple):
    """A weighted, undirected graph of neighbours, which lists each edge once.

    Some of its E slots may be padding, which has both ends at -1 and a weight of 0.

    Attributes:
        edge_index: The two vertices of each edge, `[2, E]`.
        weights: The strength of each edge, `[E]`, from 0 to 1.
    """

    edge_index: Tensor
    weights: Tensor


register_result(FuzzyGraph, "umap.FuzzyGraph")


def fuzzy_graph(
    distances: Tensor,
    indices: Tensor,
    local_connectivity: float = 1.0,
    set_op_mix_ratio: float = 1.0,
) -> FuzzyGraph:
    """Builds UMAP's weighted graph from the result of :func:`~torch_knn.knn_graph`.

    The weights are within 1e-3 of umap-learn's, and are differentiable in `distances`. Neighbours
    at a distance of 0 get a weight of 1.

    Args:
        distances: The distances from each row to its k nearest other rows, `[n, k]`, in ascending
            order. UMAP's `n_neighbors` counts the row itself, so k columns stand for
            `n_neighbors = k + 1`.
        indices: The indices of those neighbours, `[n, k]`.
        local_connectivity: How many of its nearest neighbours at a positive distance each row is
            connected to with full weight.
        set_op_mix_ratio: How the two directions of an edge are joined. 1 takes their fuzzy union, 0
            takes their fuzzy intersection, and a value between blends the two.

    Returns:
        A :class:`FuzzyGraph` with `n * k` slots. Those that no edge needs are padding.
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
    """Weakens the edges of a graph that join vertices with different labels.

    Args:
        edge_index: The edges of the graph, `[2, E]`.
        weights: The weights of the edges, `[E]`.
        labels: The label of each vertex, `[n]`.
        target_weight: How much the labels count, from 0 to 1.
        target_metric: With `"categorical"`, the labels are integer classes, and -1 means
            unlabelled. With `"ordinal"`, they are numbers, and an edge gets weaker the more its
            ends differ.

    Returns:
        The new weights, `[E]`, for the same `edge_index`.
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
    """Combines two graphs of the same vertices into one.

    Args:
        edge_index: The edges of the first graph, `[2, E1]`.
        weights: The weights of the first graph, `[E1]`.
        other_edge_index: The edges of the second graph, `[2, E2]`.
        other_weights: The weights of the second graph, `[E2]`.
        n: The number of vertices.
        operation: `"intersection"` favours the edges that are in both graphs, `"union"` keeps those
            in either, and `"difference"` favours those that are only in the first.
        other_share: How much the second graph counts, from 0 to 1. A union ignores it.
        even_out: If true, gives every vertex about the same total weight, as :func:`fuzzy_graph`
            does.
        absent_weight: The weight that an edge counts as having in a graph that lacks it, from 0 to
            1. By default it is half of that graph's lightest weight, within fixed bounds.

    Returns:
        The combined :class:`FuzzyGraph`. Its weights are differentiable in those of both graphs.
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
    """Measures how far each vertex lies from its neighbours, as densMAP needs it.

    Args:
        distances: The distances `[n, k]` from which :func:`fuzzy_graph` built the graph.
        edge_index: The edges of that graph, `[2, n * k]`.
        weights: The weights of that graph, `[n * k]`.

    Returns:
        The logarithm of the weighted mean of each vertex's squared edge lengths, `[n]`. It is NaN
        for a vertex that has no edge of positive length.
    """
    result: Tensor = torch.ops.torch_knn.umap_local_radii(distances, edge_index, weights)
    return result


def curve_parameters(min_dist: float = 0.1, spread: float = 1.0) -> tuple[float, float]:
    """Fits the curve that turns a distance in the embedding into a similarity.

    Two embedded points have the similarity `q = 1 / (1 + a * distance ** (2 * b))`. The fitted
    curve stays near 1 up to `min_dist`, and then falls off on the scale of `spread`.

    Args:
        min_dist: How closely neighbours may pack in the embedding, from 0 to `spread`.
        spread: The scale of the embedding, which is positive.

    Returns:
        The pair `(a, b)`, which the other functions of this module take.
    """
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
    """Computes UMAP's loss of an embedding on a whole graph.

    With the similarity q of :func:`curve_parameters`, an edge costs `-log(q)`, and each of its
    negative samples costs `-repulsion_strength * log(1 - q)`. A negative sample is any other row,
    drawn at random. In its cost, 0.1 is added to `a * distance ** (2 * b)`. That bounds the push
    between points that happen to lie close, so training needs no gradient clipping.

    Args:
        embedding: The position of each vertex, `[n, c]`.
        edge_index: The edges of the graph, `[2, E]`.
        weights: The weights of the edges, `[E]`.
        a: The first parameter of the similarity curve, from :func:`curve_parameters`.
        b: The second parameter of that curve.
        negative_sample_rate: The number of negative samples for each edge.
        repulsion_strength: The weight of the negative samples in the loss.
        seed: The seed of the negative samples. By default each call draws a seed from PyTorch's
            generator.

    Returns:
        The weighted mean of the edges' costs, as a scalar tensor. It is differentiable in
        `embedding` and `weights`.
    """
    result: Tensor = torch.ops.torch_knn.umap_loss(
        embedding, edge_index, weights, a, b, negative_sample_rate, repulsion_strength, seed
    )
    return result


def sample_edges(
    edge_index: Tensor, weights: Tensor, n_edges: int, seed: int | None = None
) -> Tensor:
    """Draws a mini-batch of edges for :func:`edge_loss`.

    Each draw picks an edge with a probability in proportion to its weight, and in either direction.

    Args:
        edge_index: The edges of the graph, `[2, E]`.
        weights: The weights of the edges, `[E]`.
        n_edges: The number of edges to draw.
        seed: The random seed. By default each call draws a seed from PyTorch's generator.

    Returns:
        The two ends of each drawn edge, `[2, n_edges]`. All are -1 if no edge has any weight.
    """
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
    """Computes UMAP's loss on a mini-batch of edges from :func:`sample_edges`.

    An edge has the same cost as in :func:`loss`, but its negative samples come from the mini-batch.
    Only the ends of the sampled edges therefore have to be embedded.

    Args:
        head: The position of the first end of each edge, `[E, c]`.
        tail: The position of the second end of each edge, `[E, c]`.
        a: The first parameter of the similarity curve, from :func:`curve_parameters`.
        b: The second parameter of that curve.
        negative_sample_rate: The number of negative samples for each edge.
        repulsion_strength: The weight of the negative samples in the loss.
        seed: The seed of the negative samples. By default each call draws a seed from PyTorch's
            generator.

    Returns:
        The plain mean of the edges' costs, as a scalar tensor. It is differentiable in `head` and
        `tail`.
    """
    result: Tensor = torch.ops.torch_knn.umap_edge_loss(
        head, tail, a, b, negative_sample_rate, repulsion_strength, seed
    )
    return result


def spectral_init(
    edge_index: Tensor, weights: Tensor, n: int, n_components: int = 2, seed: int = 0
) -> Tensor:
    """Computes starting positions for a layout, from the eigenvectors of the graph's Laplacian.

    Disconnected components of the graph are placed apart. If the solver has not converged after
    3,000 steps, it warns and uses its last estimate.

    Args:
        edge_index: The edges of the graph, `[2, E]`.
        weights: The weights of the edges, `[E]`.
        n: The number of vertices.
        n_components: The number of dimensions of the layout. Those past the 64th start as small
            noise.
        seed: The random seed of the solver.

    Returns:
        The positions, `[n, n_components]` in float32, which span about 10 units. They are not
        differentiable.
    """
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
    """Lays out a graph by UMAP's stochastic descent, from given starting positions.

    It computes in float32 and is not differentiable. For a layout that has a gradient, pass the
    result to :func:`equilibrium`.

    Args:
        embedding: The starting positions, `[n, c]`, such as those of :func:`spectral_init`. This
            tensor is not modified.
        edge_index: The edges of the graph, `[2, E]`.
        weights: The weights of the edges, `[E]`.
        a: The first parameter of the similarity curve, from :func:`curve_parameters`.
        b: The second parameter of that curve.
        n_epochs: The number of epochs.
        learning_rate: The initial step size, which falls to 0 over the epochs.
        negative_sample_rate: The number of random points that repel a point each time that one of
            its edges attracts it.
        repulsion_strength: The weight of that repulsion.
        seed: The random seed.
        output_metric: The space of the layout, which is `"euclidean"`, `"haversine"` (a sphere) or
            `"hyperboloid"`, as in :class:`~torch_knn.UMAP`.
        radii: The :func:`local_radii` of the data, `[n]`. If they are given, the layout is that of
            densMAP, which preserves density. It needs the `"euclidean"` output metric.
        dens_lambda: The strength of densMAP's force.
        dens_frac: The share of the epochs, at the end, in which densMAP's force acts.
        dens_var_shift: A number that densMAP adds to the variance of the layout's radii, so that
            its force stays finite where the radii are all alike.

    Returns:
        The new positions, `[n, c]`.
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
    """Turns a fitted layout into one that is differentiable in the graph's weights.

    An ordinary fit takes random steps and never quite comes to rest, so it has no useful
    derivative. This function ties each point to its position in `anchor` by a spring, and finds the
    layout at which UMAP's forces balance the springs. That layout moves smoothly with the weights.

    Memory grows with the number of edges, and not with the number of steps. A solve that has not
    converged after 5,000 steps warns. A vertex without any edge stays at its anchor.

    Args:
        anchor: A fitted layout of the same vertices, `[n, c]`. In a training loop, pass the result
            of the last step, detached.
        edge_index: The edges of the graph, `[2, E]`, as :func:`fuzzy_graph` gives them.
        weights: The weights of the edges, `[E]`.
        a: The first parameter of the similarity curve, from :func:`curve_parameters`.
        b: The second parameter of that curve.
        spring: How firmly each point is held to its anchor. With a weaker spring, the layout
            responds more to the weights, and the solve takes more steps.
        negative_sample_rate: Scales the repulsion, to match a fit with this many negative samples.
        repulsion_strength: A further factor on the repulsion, as in a fit.
        tolerance: The root mean square of the force that may be left on the points. By default it
            is 1e-4. In float64 it is 1e-11, at which finite differences agree with the gradient.
        seed: The seed that chooses which points repel one another. Keep it the same throughout a
            training loop.

    Returns:
        The positions, `[n, c]`. They have first derivatives in `anchor` and `weights`, in reverse
        and forward mode. Taking a second derivative raises an error.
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
    """Computes a UMAP embedding of `x` that is differentiable in `x`.

    It searches for neighbours exactly, builds their :func:`fuzzy_graph`, and returns the
    :func:`equilibrium` of that graph. The choice of neighbours is held fixed in the gradient.

    Rows that are equal share one point, and the first of them gets its whole gradient.

    Args:
        x: The rows, as a dense tensor `[n, d]` of any dtype that :func:`~torch_knn.knn` takes.
        n_neighbors: The size of each row's neighbourhood, which counts the row itself.
        n_components: The number of dimensions of the embedding.
        metric: Any metric of :func:`~torch_knn.knn` but `"inner_product"`.
        min_dist: How closely neighbours may pack in the embedding, as in :class:`~torch_knn.UMAP`.
        spread: The scale of the embedding, as in :class:`~torch_knn.UMAP`.
        anchor: An earlier layout of the same rows in the same order, `[n, n_components]`. In a
            training loop whose steps all have the same rows, pass the result of the last step,
            detached. The step is then quicker, and the picture stays in place. By default an
            ordinary fit supplies the anchor, which counts as a constant.
        spring: How firmly each point is held to its anchor, as in :func:`equilibrium`.
        tolerance: The force that may be left on the points, as in :func:`equilibrium`.
        seed: The seed of the fit, and of which points repel one another. Keep it the same
            throughout a training loop.

    Returns:
        The positions, `[n, n_components]`. They have first derivatives, in reverse and forward
        mode. Taking a second derivative raises an error.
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
    """Places new rows in a fitted embedding, given their neighbours among the fitted rows.

    Each position is a weighted mean of the neighbours' positions. It is continuous in the new row,
    and differentiable in `distances`.

    Args:
        distances: The distances from each new row to its nearest fitted rows, `[n, k]`, as
            :func:`~torch_knn.knn` returns them.
        indices: The indices of those fitted rows, `[n, k]`.
        embedding: The positions of the m fitted rows, `[m, c]`.
        a: The first parameter of the fit's similarity curve, from :func:`curve_parameters`.
        b: The second parameter of that curve.
        residuals: A correction for each fitted row, `[m, c]`. Without it, the mean draws points
            towards the middle of their cluster. With it, a new row that equals a fitted row gets
            exactly that row's position. To compute it, search the fitted rows against themselves
            with :func:`~torch_knn.knn`, call this function on the result without `residuals`, and
            subtract the positions that it returns from `embedding`.

    Returns:
        The positions of the new rows, `[n, c]`.
    """
    result: Tensor = torch.ops.torch_knn.umap_transform(
        distances, indices, embedding, a, b, residuals
    )
    return result
