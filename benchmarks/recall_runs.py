"""Runs and reports work whose results have a recall."""

import argparse
import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from timing import describe_machine, print_kernels, timed_with_memory

import torch_knn
from torch_knn import Neighbors


@dataclass(frozen=True)
class Work:
    series: str
    setting: str
    call: Callable[[], object]
    exact: Neighbors | None = None
    """For a search: the right answer, or its first rows."""


@dataclass(frozen=True)
class Figure:
    series: str
    setting: str
    milliseconds: float
    recall: float | None


def add_arguments(parser: argparse.ArgumentParser, cases: list[str]) -> None:
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seconds", type=float, default=1.0, help="time spent on each figure")
    parser.add_argument("--kernels", action="store_true", help="also list our kernels' times")
    parser.add_argument("--json", type=Path, help="a file for the figures, for plot_recall.py")


def measure(work: Work, arguments: argparse.Namespace) -> Figure:
    on_gpu = arguments.device != "cpu"
    milliseconds, memory, result = timed_with_memory(work.call, on_gpu, arguments.seconds)
    recall = None
    if work.exact is not None and isinstance(result, Neighbors):
        judged = Neighbors(*(part[: len(work.exact.indices)] for part in result))
        recall = torch_knn.recall(judged, work.exact)
    shown = "-" if recall is None else f"{recall:.4f}"
    print(f"{work.series:<19}{work.setting:<15}{milliseconds:10.3f}{shown:>9}{memory:>9}")
    if arguments.kernels and on_gpu:
        print_kernels(work.call)
    return Figure(work.series, work.setting, milliseconds, recall)


def run_all(works: Iterable[Work], arguments: argparse.Namespace) -> None:
    print(describe_machine())
    print(f"{'case':<19}{'work':<15}{'ms':>10}{'recall':>9}{'MiB':>9}")
    figures = [asdict(measure(work, arguments)) for work in works]
    if arguments.json:
        arguments.json.write_text(json.dumps({"device": arguments.device, "figures": figures}))
