"""How calls are timed."""

import statistics
import time
from collections.abc import Callable
from typing import TypeVar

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


def timed(call: Callable[[], Result], on_gpu: bool, seconds: float) -> tuple[float, float, Result]:
    """The first call, then the median of those that fit in `seconds`, and the last result."""
    first, result = timed_once(call, on_gpu)
    times: list[float] = []
    spent = 0.0
    while not times or spent < 1000 * seconds:
        milliseconds, result = timed_once(call, on_gpu)
        times.append(milliseconds)
        spent += milliseconds
    return first, statistics.median(times), result


def timed_with_memory(
    call: Callable[[], Result], on_gpu: bool, seconds: float
) -> tuple[float, str, Result]:
    """The median time, one call's peak of GPU memory in MiB, and the result."""
    memory = "-"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        timed_once(call, on_gpu)
        memory = f"{(torch.cuda.max_memory_allocated() - before) / 2**20:.0f}"
    _, milliseconds, result = timed(call, on_gpu, seconds)
    return milliseconds, memory, result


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
