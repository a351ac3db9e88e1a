"""The estimators' parameters: umap-learn's names, order and defaults, and what is asked of each."""

import math
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from torch_knn._inputs import ArrayLike
from torch_knn._metrics import greatest_distance
from torch_knn.umap._metric import check_metric, name_of
from torch_knn.umap.functional import curve_parameters

_LARGEST_COUNT = 2**31 - 1
# Far above any real use. docs/contract.md states them, and the operators have the same.
_MOST_SETTING = 4096
_MOST_EPOCHS = 1_000_000
_MOST_JOBS = 1024

OUTPUT_METRICS = {"euclidean": "euclidean", "l2": "euclidean"}
OUTPUT_METRICS |= {"haversine": "haversine", "hyperboloid": "hyperboloid"}

# These would change the result, so they must keep their defaults.
_UNSUPPORTED = (
    "output_metric_kwds",
    "negative_selection_range",
    "negative_sample_scale",
    "exclude_graph_neighbors",
    "init_scale_factor",
    "umato",
    "umato_n_hubs",
    "umato_global_epochs",
)

# These tune machinery of umap-learn's that is absent here, so scripts that set them may go on.
_NEEDLESS = {
    "low_memory": "the search keeps no matrix of distances",
    "angular_rp_forest": "the metric decides the kind of forest",
    "transform_queue_size": "transform searches exactly",
    "transform_seed": "transform draws no random numbers",
    "nearest_neighbor_backend": "the search is torch_knn's own",
    **dict.fromkeys(
        ("compatibility_layout", "optimizer", "negative_sample_scale_adaptation_samples"),
        "there is one way to optimise the layout",
    ),
    **dict.fromkeys(
        (
            "recursive_coarsening_ratio",
            "coarse_layout_weights",
            "coarsen_on_layout_weights",
            "recursive_init_kwds",
        ),
        "the spectral start stands in for the recursive one",
    ),
    "init_rescale": "a start is scaled alike along all axes",
}


def check_count(name: str, value: object, least: int, most: int = _LARGEST_COUNT) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise ValueError(f"{name} must be an integer from {least} to {most}, got {value!r}")


def _check_number(name: str, value: object, most: float = math.inf) -> None:
    if not (isinstance(value, Real) and 0 <= float(value) <= most and math.isfinite(value)):
        wanted = "a finite number that is not negative" if most == math.inf else f"in [0, {most}]"
        raise ValueError(f"{name} must be {wanted}, got {value!r}")


def _check_positive(name: str, value: object) -> None:
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise ValueError(f"{name} must be a positive, finite number, got {value!r}")


@dataclass(eq=False, repr=False)
class Options:
    n_neighbors: int = 15
    n_components: int = 2
    metric: str | Callable[..., Any] = "euclidean"
    metric_kwds: dict[str, Any] | None = None
    output_metric: str = "euclidean"
    output_metric_kwds: dict[str, Any] | None = None
    n_epochs: int | None = None
    learning_rate: float = 1.0
    init: str | ArrayLike = "spectral"
    min_dist: float = 0.1
    spread: float = 1.0
    low_memory: bool = True
    n_jobs: int | None = -1
    set_op_mix_ratio: float = 1.0
    local_connectivity: float = 1.0
    repulsion_strength: float = 1.0
    negative_sample_rate: int = 5
    transform_queue_size: float = 4.0
    a: float | None = None
    b: float | None = None
    random_state: int | np.random.RandomState | np.random.Generator | None = None
    angular_rp_forest: bool = False
    target_n_neighbors: int = -1
    target_metric: str | Callable[..., Any] = "categorical"
    target_metric_kwds: dict[str, Any] | None = None
    target_weight: float = 0.5
    transform_seed: int = 42
    transform_mode: str = "embedding"
    force_approximation_algorithm: bool = False
    verbose: bool = False
    tqdm_kwds: dict[str, Any] | None = None
    unique: bool = False
    densmap: bool = False
    dens_lambda: float = 2.0
    dens_frac: float = 0.3
    dens_var_shift: float = 0.1
    output_dens: bool = False
    disconnection_distance: float | None = None
    precomputed_knn: tuple[ArrayLike, ...] | None = (None, None, None)
    device: str | torch.device | None = None
    _: KW_ONLY
    compatibility_layout: bool | None = None
    optimizer: str | None = None
    negative_selection_range: str | float = "auto"
    negative_sample_scale: float | None = None
    exclude_graph_neighbors: bool = False
    negative_sample_scale_adaptation_samples: int = 128
    recursive_coarsening_ratio: int = 4
    nearest_neighbor_backend: str = "auto"
    coarse_layout_weights: str = "transition"
    coarsen_on_layout_weights: bool = True
    init_rescale: str = "balance"
    init_scale_factor: float = 1.0
    recursive_init_kwds: dict[str, Any] | None = None
    umato: bool = False
    umato_n_hubs: int | None = None
    umato_global_epochs: int | None = None


def _is_default(options: Options, name: str) -> bool:
    default = next(field.default for field in fields(Options) if field.name == name)
    value = getattr(options, name)
    if isinstance(value, Mapping):
        return not value
    return value is default or (np.isscalar(value) and bool(value == default))


def refuse_changes(options: Options, *names: str) -> None:
    for name in names:
        if not _is_default(options, name):
            raise ValueError(
                f"{type(options).__name__} does not support the option {name}: leave it at its "
                f"default, {getattr(Options, name)!r}"
            )


def _check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")


def _check_output(options: Options) -> None:
    _check_choice("transform_mode", options.transform_mode, ("embedding", "graph"))
    _check_choice("output_metric", options.output_metric, OUTPUT_METRICS)
    if options.output_metric == "haversine" and options.n_components != 2:
        raise ValueError(
            f"output_metric='haversine' needs n_components=2, got {options.n_components}"
        )
    if (options.densmap or options.output_dens) and OUTPUT_METRICS[
        options.output_metric
    ] != "euclidean":
        raise ValueError(
            f"densmap and output_dens need output_metric='euclidean', got {options.output_metric!r}"
        )
    _check_number("dens_lambda", options.dens_lambda)
    _check_number("dens_frac", options.dens_frac, most=1)
    _check_number("dens_var_shift", options.dens_var_shift)


def _check_target(options: Options) -> None:
    if options.target_n_neighbors != -1:
        check_count("target_n_neighbors", options.target_n_neighbors, 2)
    if options.target_metric in ("categorical", "ordinal"):
        refuse_changes(options, "target_metric_kwds")
    elif options.target_metric in ("precomputed", "string", "count"):
        raise ValueError(
            "target_metric must be 'categorical' (which takes text), 'ordinal' (which takes "
            f"counts) or a metric of rows, got {options.target_metric!r}"
        )
    else:
        check_metric(options.target_metric, options.target_metric_kwds, "target_metric")


def check_n_jobs(n_jobs: object) -> None:
    if n_jobs is not None and not (
        isinstance(n_jobs, Integral) and 0 < abs(int(n_jobs)) <= _MOST_JOBS
    ):
        raise ValueError(
            f"n_jobs must be None or an integer from -{_MOST_JOBS} to {_MOST_JOBS} other than 0, "
            f"got {n_jobs!r}"
        )


def check_options(options: Options) -> None:
    """Everything that can be checked without the data."""
    refuse_changes(options, *_UNSUPPORTED)
    check_metric(options.metric, options.metric_kwds)
    _check_target(options)
    _check_output(options)
    check_count("n_neighbors", options.n_neighbors, 2)
    check_count("n_components", options.n_components, 1, _MOST_SETTING)
    check_count("negative_sample_rate", options.negative_sample_rate, 0, _MOST_SETTING)
    if options.n_epochs is not None:
        check_count("n_epochs", options.n_epochs, 0, _MOST_EPOCHS)
    check_n_jobs(options.n_jobs)
    for name in ("learning_rate", "min_dist", "local_connectivity", "repulsion_strength"):
        _check_number(name, getattr(options, name))
    for name in ("set_op_mix_ratio", "target_weight"):
        _check_number(name, getattr(options, name), most=1)
    _check_positive("spread", options.spread)
    if options.min_dist > options.spread:
        raise ValueError(
            f"min_dist must not exceed spread ({options.spread}), got {options.min_dist}"
        )
    if (options.a is None) != (options.b is None):
        raise ValueError(f"a and b must be given together, got a={options.a} and b={options.b}")
    if options.a is not None:
        _check_positive("a", options.a)
        _check_positive("b", options.b)
    if options.disconnection_distance not in (None, math.inf):
        _check_positive("disconnection_distance", options.disconnection_distance)
    for name, reason in _NEEDLESS.items():
        if not _is_default(options, name):
            warnings.warn(f"{name} has no effect here: {reason}", stacklevel=2)


def reach_of(options: Options) -> float:
    """The distance from which on rows are no neighbours."""
    given = options.disconnection_distance
    return greatest_distance(name_of(options.metric)) if given is None else float(given)


def curve_of(options: Options) -> tuple[float, float]:
    if options.a is None or options.b is None:
        return curve_parameters(float(options.min_dist), float(options.spread))
    return float(options.a), float(options.b)


def draw_seed(random_state: object) -> int:
    if random_state is None:
        return int(torch.randint(_LARGEST_COUNT, (), device="cpu"))
    if isinstance(random_state, np.random.RandomState | np.random.Generator):
        return int.from_bytes(random_state.bytes(4), "little")
    if isinstance(random_state, Integral) and 0 <= int(random_state) < 2**63:
        return int(random_state)
    raise ValueError(
        "random_state must be None, an integer from 0 to 2**63 - 1 or a NumPy generator, got "
        f"{random_state!r}"
    )
