"""The estimators' parameters: umap-learn's names, order and defaults, and what is asked of each."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from torch_knn._inputs import ArrayLike
from torch_knn._metrics import greatest_distance, no_rows
from torch_knn.neighbors import knn_graph
from torch_knn.umap.functional import curve_parameters

_LARGEST_COUNT = 2**31 - 1
# Far above any real use. docs/contract.md states them, and the operators have the same.
_MOST_SETTING = 4096
_MOST_EPOCHS = 1_000_000
_MOST_JOBS = 1024

_APPROXIMATED = ("euclidean", "l2", "sqeuclidean", "cosine", "correlation")

# These must keep their defaults.
_UNSUPPORTED = (
    "output_metric",
    "output_metric_kwds",
    "target_n_neighbors",
    "target_metric",
    "target_metric_kwds",
    "transform_mode",
    "densmap",
    "dens_lambda",
    "dens_frac",
    "dens_var_shift",
    "output_dens",
)

# These tune machinery of umap-learn's that is absent here, so scripts that set them may go on.
_NEEDLESS = {
    "low_memory": "the search keeps no matrix of distances",
    "angular_rp_forest": "the metric decides the kind of forest",
    "transform_queue_size": "transform searches exactly",
    "transform_seed": "transform draws no random numbers",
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
    metric: str = "euclidean"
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
    target_metric: str = "categorical"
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


def exponent_of(options: Options) -> float:
    """Minkowski's p, which is all that `metric_kwds` may hold."""
    if options.metric != "minkowski" or not isinstance(options.metric_kwds, Mapping):
        refuse_changes(options, "metric_kwds")
        return 2.0
    p = options.metric_kwds.get("p", 2.0)
    if set(options.metric_kwds) - {"p"} or not (isinstance(p, Real) and float(p) >= 1):
        raise ValueError(f"metric_kwds may hold only a p of at least 1, got {options.metric_kwds}")
    return float(p)


def _check_metric(metric: object) -> None:
    if not isinstance(metric, str):
        raise ValueError(f"metric must be a name, got {metric!r}")
    if metric == "inner_product":
        raise ValueError("metric must be a distance for UMAP, got 'inner_product'. Try 'cosine'.")
    if metric != "precomputed":
        try:
            knn_graph(no_rows(metric), 1, metric)
        except RuntimeError as error:
            raise ValueError(f"{error}. UMAP also takes 'precomputed'.") from None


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
    _check_metric(options.metric)
    exponent_of(options)
    if options.force_approximation_algorithm and options.metric not in _APPROXIMATED:
        raise ValueError(
            f"force_approximation_algorithm needs a metric among {', '.join(_APPROXIMATED)}, "
            f"got {options.metric!r}"
        )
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
    return greatest_distance(options.metric) if given is None else float(given)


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
