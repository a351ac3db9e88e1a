"""Times UMAP beside umap-learn, with the quality of each embedding."""

import argparse
import importlib.util
import math
import warnings
from collections.abc import Callable

import torch
from timing import describe_machine, print_kernels, timed
from torch import Tensor
from workloads import descriptors, fashion, fashion_labels

from torch_knn import UMAP, ParametricUMAP, knn

QUALITY_ROWS = 2000
QUALITY_NEIGHBORS = 15

Fit = Callable[[], object]


def quality(rows: Tensor, labels: Tensor | None, embedding: Tensor) -> tuple[float, float, float]:
    """Trustworthiness, neighbour recall and label accuracy, of the first rows against all."""
    n, k, count = len(rows), QUALITY_NEIGHBORS, min(len(rows), QUALITY_ROWS)
    ids = torch.arange(n, device=rows.device)
    found = knn(embedding[:count], embedding, k, query_group=ids[:count], corpus_group=ids).indices
    ranks = []
    for own in ids[:count].split(100):
        matrix = torch.cdist(rows[own].double(), rows.double()).scatter(1, own[:, None], torch.inf)
        # From 1, for the nearest other row.
        ranks.append(1 + (matrix[:, None] < matrix.gather(1, found[own])[..., None]).sum(2))
    rank = torch.cat(ranks).double()
    trust = 1 - 2 * (rank - k).relu().sum() / (count * k * (2 * n - 3 * k - 1))
    accuracy = math.nan
    if labels is not None:
        accuracy = float((labels[found].mode(1).values == labels[:count]).double().mean())
    return float(trust), float((rank <= k).double().mean()), accuracy


def umap_learn(rows: Tensor, seed: int | None) -> Fit:
    from umap import umap_

    warnings.filterwarnings("ignore", "n_jobs value")
    array = rows.numpy()
    return lambda: umap_.UMAP(random_state=seed).fit_transform(array)


def ours(model: UMAP | ParametricUMAP, data: object) -> Fit:
    return lambda: model.fit_transform(data)


GPU_CASES: dict[str, Callable[[Tensor], Fit]] = {
    "gpu": lambda rows: ours(UMAP(random_state=0), rows.cuda()),
    "gpu-from-numpy": lambda rows: ours(UMAP(random_state=0), rows.numpy()),
    "gpu-descriptors": lambda rows: ours(UMAP(random_state=0), rows.cuda()),
    "gpu-parametric": lambda rows: ours(ParametricUMAP(random_state=0), rows.cuda()),
}
LARGE_CASE = "gpu-descriptors"
CPU_CASES: dict[str, Callable[[Tensor], Fit]] = {
    "cpu": lambda rows: ours(UMAP(random_state=0), rows),
}
PEER_CASES: dict[str, Callable[[Tensor], Fit]] = {
    "umap-learn": lambda rows: umap_learn(rows, None),
    "umap-learn-seeded": lambda rows: umap_learn(rows, 0),
}


def main() -> None:
    has_gpu = torch.cuda.is_available()
    cases = (GPU_CASES if has_gpu else {}) | CPU_CASES
    cases |= PEER_CASES if importlib.util.find_spec("umap") else {}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--seconds", type=float, default=1.0, help="time spent on each figure")
    parser.add_argument("--kernels", action="store_true", help="also list our kernels' times")
    arguments = parser.parse_args()

    print(describe_machine())
    print(f"{'case':<19}{'first, ms':>11}{'ms':>11}{'trust':>8}{'recall':>8}{'labels':>8}")
    for name in arguments.cases:
        if name == LARGE_CASE:
            rows, labels = descriptors("cuda")[1], None
        else:
            rows, labels = fashion("cpu"), fashion_labels("cuda" if has_gpu else "cpu")
        fit = cases[name](rows)
        judged = rows.cuda() if has_gpu else rows
        first, median, embedding = timed(fit, name in GPU_CASES, arguments.seconds)
        scores = quality(judged, labels, torch.as_tensor(embedding, device=judged.device))
        print(f"{name:<19}{first:11.1f}{median:11.1f}", *(f"{score:7.4f}" for score in scores))
        if arguments.kernels and name in GPU_CASES:
            print_kernels(fit)


if __name__ == "__main__":
    main()
