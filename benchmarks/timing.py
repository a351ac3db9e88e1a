"""How calls are timed."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

Result = TypeVar("Result")


def describe_machine() -> str:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    cpu = f"{torch.get_num_threads()} threads of {torch.backends.cpu.get_cpu_capability()}"
    return f"torch {torch.__version__}, {gpu}, {cpu}"


def timed_once(call: Callable[[], Result], on_gpu: bool) -> tuple[float, Result]:
    """One whole, synchronised call, in milliseconds."""
    start = time.perf_counter()
    result = call()
    if on_gpu:
        torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start), result


class Timing(NamedTuple):
    first: float
    median: float
    mebibytes: float
    """The first call's peak in the GPU's allocator, beyond what was there before."""


def timed(call: Callable[[], Result], on_gpu: bool, seconds: float) -> tuple[Timing, Result]:
    """The first call, then the median of those that fit in `seconds`, and the last result."""
    if on_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated() if on_gpu else 0
    first, result = timed_once(call, on_gpu)
    peak = torch.cuda.max_memory_allocated() - before if on_gpu else 0
    times: list[float] = []
    spent = 0.0
    while not times or spent < 1000 * seconds:
        # Held on to, it would make the allocator find room for a second.
        del result
        milliseconds, result = timed_once(call, on_gpu)
        times.append(milliseconds)
        spent += milliseconds
    return Timing(first, statistics.median(times), peak / 2**20), result


def print_kernels(call: Callable[[], object]) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    for event in profile.key_averages():
        if event.device_time_total > 0:
            name = event.key
            for noise in ("void ", "torch_knn::", "cuda::", "(anonymous namespace)::"):
                name = name.replace(noise, "")
            print(f"    {event.device_time_total / 1000:9.3f} ms  {event.count:4} x {name[:48]}")
