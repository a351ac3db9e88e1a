"""How `y` changes the graph: the parameters that begin with `target_`."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torch_knn._inputs import ArrayLike, read_rows
from torch_knn.umap._labels import UNLABELLED, read_labels
from torch_knn.umap._metric import Metric, name_of, rows_for
from torch_knn.umap._options import Options
from torch_knn.umap.functional import FuzzyGraph, combine, fuzzy_graph, supervise

Supervision = Callable[[FuzzyGraph], FuzzyGraph]


def read_target(y: ArrayLike, options: Options, n: int, device: torch.device) -> Tensor | None:
    """Class codes `[n]`, or else numbers `[n, columns]`. None if it tells nothing."""
    if y is None:
        return None
    if options.target_metric == "categorical":
        labels = read_labels(y, n, device)
        return labels if (labels != UNLABELLED).any() else None
    if hasattr(y, "columns") and len(y.columns) == 1:
        y = y[y.columns[0]]
    if options.target_metric == "ordinal" and getattr(getattr(y, "dtype", None), "ordered", False):
        codes = y.cat.codes if hasattr(y, "cat") else y.codes
        y = np.where(codes < 0, np.nan, codes)
    given = y.detach() if isinstance(y, Tensor) else np.asanyarray(y)
    if given.ndim not in (1, 2) or len(given) != n:
        raise ValueError(
            f"y must hold a value or a row of values for each of {n} rows, got shape "
            f"{tuple(given.shape)}"
        )
    values = read_rows(given.reshape(n, -1), device, "y")
    if options.target_metric == "ordinal" and values.shape[1] != 1:
        raise ValueError(
            f"y must have one column for target_metric='ordinal', got {values.shape[1]}"
        )
    return values


def _agreed_labels(labels: Tensor, vertices: Tensor, count: int) -> Tensor:
    """The label that a vertex's labelled rows agree on."""
    counts = (labels != UNLABELLED) & (vertices >= 0)
    least, greatest = (
        labels.new_full((count,), UNLABELLED).scatter_reduce(
            0, vertices[counts], labels[counts], reduction, include_self=False
        )
        for reduction in ("amin", "amax")
    )
    return least.where(least == greatest, UNLABELLED)


def _mean_values(values: Tensor, vertices: Tensor, count: int) -> Tensor:
    owners, owned = vertices[vertices >= 0], values[vertices >= 0].double()
    sums = owned.new_zeros(count, values.shape[1]).index_put((owners,), owned, accumulate=True)
    return (sums / owners.bincount(minlength=count)[:, None]).to(values.dtype)


def supervision_by(
    target: Tensor | None, vertices: Tensor, count: int, options: Options
) -> Supervision:
    """For a graph of `count` vertices, where `vertices` has that of each row."""
    share = float(options.target_weight)
    if target is None or count == 0:
        return lambda graph: graph
    if options.target_metric == "categorical":
        labels = _agreed_labels(target, vertices, count)
        return lambda graph: FuzzyGraph(graph.edge_index, supervise(*graph, labels, share))
    values = _mean_values(target, vertices, count)
    if options.target_metric == "ordinal":
        return lambda graph: FuzzyGraph(
            graph.edge_index, supervise(*graph, values[:, 0], share, "ordinal")
        )
    values = rows_for(values, name_of(options.target_metric))
    k = int(options.n_neighbors if options.target_n_neighbors == -1 else options.target_n_neighbors)
    metric = Metric.read(options.target_metric, options.target_metric_kwds, values)
    other = fuzzy_graph(*metric.graph(values, min(k, count) - 1))
    return lambda graph: combine(*graph, *other, count, "intersection", share)
