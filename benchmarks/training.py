"""The operators that follow a search in a training step, and softmin."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, scaled_dot_product_attention
from work import OURS, Case, Judge, Work
from workloads import blobs, gauss

import torch_knn

CHECKED_ROWS = 64


def step(function: Callable[..., Tensor], *given: Tensor) -> Callable[[], Tensor]:
    """Forward, and backward to all that is given, from a Gaussian upstream gradient."""
    inputs = [part.detach().requires_grad_() for part in given]
    upstream: list[Tensor] = []

    def run() -> Tensor:
        result = function(*inputs)
        if not upstream:
            upstream.append(torch.randn_like(result))
        torch.autograd.grad(result, inputs, upstream)
        return result.detach()

    return run


def error_against(exact: Tensor, unit: float) -> Judge:
    """The largest error in the first rows."""
    return lambda result: {"error": float((result[: len(exact)] - exact).abs().max()) / unit}


def weighted_sum(device: str, rows: int = 1_000_000, queries: int = 65_536) -> Iterator[Work]:
    values, weights = gauss(rows, 256, device=device), gauss(queries, 32, device=device, seed=1)
    generator = torch.Generator(device).manual_seed(0)
    indices = torch.randint(rows, weights.shape, generator=generator, device=device)
    first = slice(CHECKED_ROWS)
    exact = (weights[first, :, None].double() * values[indices[first]]).sum(1)

    def plain(values: Tensor, weights: Tensor) -> Tensor:
        return (weights[..., None] * values[indices]).sum(1)

    def work(peer: str, function: Callable[..., Tensor], setting: str = "") -> Work:
        return Work(peer, step(function, values, weights), error_against(exact, 1), setting)

    yield work(OURS, lambda v, w: torch_knn.aggregate_neighbors(v, indices, w))
    yield work(
        OURS, lambda v, w: (w[..., None] * torch_knn.gather_neighbors(v, indices)).sum(1), "gather"
    )
    yield work(
        "PyTorch",
        lambda v, w: embedding_bag(indices, v, mode="sum", per_sample_weights=w),
        "embedding_bag",
    )
    yield work("compiled", torch.compile(plain))


def maximum(device: str, clouds: int = 32) -> Iterator[Work]:
    """As in EdgeConv."""
    values = gauss(clouds, 2048, 128, device=device)
    indices = torch_knn.knn_graph(gauss(clouds, 2048, 3, device=device, seed=1), 20).indices
    items = torch.arange(clouds, device=device)[:, None, None]

    def plain(values: Tensor) -> Tensor:
        return values[items, indices].max(2).values

    judge = error_against(plain(values), 1)
    ours = partial(torch_knn.aggregate_neighbors, indices=indices, reduce="max")
    yield Work(OURS, step(ours, values), judge)
    yield Work("PyTorch", step(plain, values), judge)
    yield Work("compiled", step(torch.compile(plain), values), judge)


def attention(device: str, heads: int = 64) -> Iterator[Work]:
    """Over each query's 32 best keys, or for PyTorch over all."""
    inputs = [
        gauss(heads, rows, 64, device=device, seed=seed).bfloat16()
        for seed, rows in enumerate((1024, 16_384, 16_384))
    ]

    def ours(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        found = torch_knn.knn(queries, keys, 32, "inner_product")
        weights = (found.distances / -8).softmax(-1)
        return torch_knn.aggregate_neighbors(values, found.indices, weights)

    def dense(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return scaled_dot_product_attention(queries[None], keys[None], values[None])

    yield Work(OURS, step(ours, *inputs))
    yield Work("PyTorch", step(dense, *inputs), setting="dense")


def softmin(x: Tensor, y: Tensor, temperature: float) -> Iterator[Work]:
    """The error is in units of the temperature."""

    def plain(x: Tensor, y: Tensor) -> Tensor:
        squares = x.square().sum(1, keepdim=True) + y.square().sum(1) - 2 * x @ y.T
        return -temperature * (squares / -temperature).logsumexp(1)

    judge = error_against(plain(x[:CHECKED_ROWS].double(), y.double()), temperature)
    ours = partial(torch_knn.softmin, temperature=torch.tensor(temperature))
    for peer, function in ((OURS, ours), ("PyTorch", plain)):
        yield Work(peer, partial(function, x, y), judge, "forward")
        yield Work(peer, step(function, x, y), judge, "with backward")


def softmin_of_gauss(rows: int, width: int, temperature: float, device: str) -> Iterator[Work]:
    x, y = (gauss(rows, width, device=device, seed=seed) for seed in range(2))
    return softmin(x, y, temperature)


def softmin_of_blobs(device: str) -> Iterator[Work]:
    x, y = (blobs(32_768, 128, 0.01, device, seed) for seed in range(2))
    return softmin(x, y, 0.01)


CASES: dict[str, Case] = {
    "aggregate-sum": weighted_sum,
    "aggregate-max": maximum,
    "attention": attention,
    "softmin": partial(softmin_of_gauss, 32_768, 128, 10.0),
    "softmin-points": partial(softmin_of_gauss, 32_768, 3, 0.01),
    "softmin-blobs": softmin_of_blobs,
    "small-aggregate": partial(weighted_sum, rows=20_000, queries=4096),
    "small-softmin": partial(softmin_of_gauss, 4096, 128, 10.0),
}
