"""The gradient of a fit: that of its equilibrium, anchored at the fitted positions."""

from typing import NoReturn

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from torch_knn._inputs import is_differentiated
from torch_knn._sparse_rows import take_rows
from torch_knn.umap._distances import with_derivative_of
from torch_knn.umap._graph import TrainingGraph
from torch_knn.umap._metric import Metric
from torch_knn.umap._options import OUTPUT_METRICS, Options, curve_of
from torch_knn.umap.functional import equilibrium
from torch_knn.umap.placement import by_row


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(context: FunctionCtx, _: Tensor, result: Tensor, reason: str) -> Tensor:
        vars(context)["reason"] = reason
        return result.clone()

    @staticmethod
    def backward(context: FunctionCtx, *_: Tensor) -> NoReturn:
        raise NotImplementedError(f"UMAP has no gradient {vars(context)['reason']}")

    @staticmethod
    def jvp(context: FunctionCtx, *_: Tensor) -> NoReturn:
        _Refusal.backward(context)


def without_gradient(result: Tensor, given: Tensor, reason: str) -> Tensor:
    """`result`, whose backward raises. Detached, it would let training go on without `given`."""
    # Where only a metric is learned, `given` needs no gradient.
    source = given if is_differentiated(given) else result.detach().requires_grad_()
    refusing: Tensor = _Refusal.apply(source, result, reason)
    return refusing


def is_learned(metric: Metric, options: Options) -> bool:
    """Whether the metric has parameters of its own that need a gradient."""
    has_parameters = metric.function is not None and metric.function.has_parameters
    settings = (options.metric_kwds or {}).values()
    return (has_parameters and torch.is_grad_enabled()) or any(map(is_differentiated, settings))


def obstacle_in(metric: Metric, data: object) -> str | None:
    """Why distances have no gradient in the data, if they have none."""
    if not isinstance(data, Tensor):
        return "in a sparse matrix of distances"
    if metric.name in ("hamming", "jaccard", "dice"):
        return f"under the metric {metric.name!r}"
    if metric.function is not None and not metric.function.is_differentiable:
        return "under a metric that works on NumPy rows. Give a function of two tensors."
    return None


def with_gradient(
    embedding: Tensor,
    given: Tensor,
    data: Tensor,
    graph: TrainingGraph,
    options: Options,
    seed: int,
) -> Tensor:
    """`embedding` to the bit. `data` is `given` as it was read, with its history."""
    obstacle = obstacle_in(graph.metric, data)
    if options.densmap or OUTPUT_METRICS[options.output_metric] != "euclidean":
        obstacle = "through a densMAP fit, or one with another output_metric"
    if obstacle is not None:
        return without_gradient(embedding, given, obstacle)
    known, indices = graph.neighbors
    if graph.metric.name == "precomputed":
        distances = data[graph.rows[:, None], graph.rows[indices.clamp_min(0)]]
    else:
        metric = Metric.read(options.metric, options.metric_kwds, data)
        rows = data if len(graph.rows) == len(data) else take_rows(data, graph.rows)
        distances = metric.between(rows, rows, indices)
    layout = equilibrium(
        embedding[graph.rows],
        *graph.weigh(with_derivative_of(known.to(distances.dtype), distances)),
        *curve_of(options),
        negative_sample_rate=int(options.negative_sample_rate),
        repulsion_strength=float(options.repulsion_strength),
        seed=seed,
    )
    return with_derivative_of(embedding, by_row(layout, graph.vertices))
