"""What each headline case must reach on an H100 or H200."""

import math
from dataclasses import dataclass, field

from work import Scores

EXACT = {"recall": 1.0}


@dataclass(frozen=True)
class Goal:
    case: str
    milliseconds: float
    least: Scores = field(default_factory=dict)
    setting: str = ""
    """Any work whose setting contains this may meet the goal."""
    is_first_call: bool = False
    mebibytes: float = math.inf


# UMAP leads, so that its first call is the process's first use of the library.
GOALS = (
    Goal("umap", 2000, setting="tensor", is_first_call=True),
    Goal("umap", 90, {"trust": 0.976, "recall": 0.13, "labels": 0.785}, "tensor"),
    Goal("umap-descriptors", 1000),
    Goal("umap-parametric", 5000, {"trust": 0.97}),
    Goal("umap-step", 25),
    Goal("umap-gradient", 1000),
    # These two stand for 2.5 and 8 times a plain fit.
    Goal("umap-densmap", 105),
    Goal("umap-50", 336),
    Goal("umap-sparse", 1000, mebibytes=4e9 / 2**20),
    Goal("descriptors", 6, EXACT),
    Goal("descriptors-k100", 8.5, EXACT),
    Goal("fashion-graph", 20, EXACT),
    Goal("descriptors-graph", 250, EXACT),
    Goal("gauss-768", 38, EXACT),
    Goal("one-query", 0.22, EXACT),
    Goal("surface-graph", 10, EXACT),
    Goal("train", 0.5, EXACT),
    Goal("train-batched", 0.6, EXACT),
    Goal("train-clouds", 0.6, EXACT),
    *(Goal(name, 9, EXACT) for name in ("sorted", "offset", "outlier", "cosine", "masked")),
    *(Goal(name, 105, EXACT) for name in ("identical", "patches")),
    Goal("pairwise", 1),
    Goal("manhattan-train", 2),
    Goal("select", 0.5),
    Goal("ivf", 1, {"recall": 0.99}, "probes"),
    Goal("ivf", 11, setting="build"),
    Goal("ivf-defaults", 1, {"recall": 0.95}, "recall=0.95"),
    Goal("ivf", 0.09, setting="one query"),
    Goal("graphs-descriptors", 300, {"recall": 0.98}, "nndescent"),
    Goal("graphs-descriptors", 120, {"recall": 0.98}, "auto"),
    Goal("graph-index", 2.2, {"recall": 0.99}, "beam"),
    Goal("graph-index", 1000, setting="build"),
)
