"""Moves one point cloud onto another by a Sinkhorn divergence, with no matrix of costs.

If GeomLoss is installed, its value is printed too.
"""

import argparse
import importlib.util
import math

import torch
from torch import Tensor

import torch_knn
from torch_knn.diagnostics import can_use_cuda

BLUR = 0.1
STEPS = 10


def best_reply(x: Tensor, y: Tensor, of_y: Tensor, temperature: Tensor) -> Tensor:
    """One Sinkhorn step: the potential on `x` that suits this one on `y`. Masses are equal."""
    return torch_knn.softmin(x, y, temperature, bias=temperature * math.log(len(y)) - of_y)


def transport_cost(x: Tensor, y: Tensor, temperatures: Tensor) -> Tensor:
    """The entropic cost of moving `x` to `y` under squared distances, at the last temperature."""
    of_x, of_y = x.new_zeros(len(x)), y.new_zeros(len(y))
    with torch.no_grad():
        for temperature in temperatures:
            of_x, of_y = (
                (of_x + best_reply(x, y, of_y, temperature)) / 2,
                (of_y + best_reply(y, x, of_x, temperature)) / 2,
            )
    # At the optimum, the potentials may be held fixed. So one step carries the whole gradient.
    return best_reply(x, y, of_y, temperatures[-1]).mean() + of_y.mean()


def sinkhorn_divergence(x: Tensor, y: Tensor, blur: float, steps: int = 100) -> Tensor:
    """For a cost of half the squared distance, and clouds that are a few units across."""
    temperatures = 2 * torch.logspace(math.log10(25), 2 * math.log10(blur), steps)
    across, within_x, within_y = (
        transport_cost(first, second, temperatures) for first, second in ((x, y), (x, x), (y, y))
    )
    return (across - (within_x + within_y) / 2) / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=1000)
    parser.add_argument("--device", default="cuda" if can_use_cuda() else "cpu")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    angles = 2 * math.pi * torch.rand(arguments.points)
    ring = torch.stack([angles.cos() + 1, angles.sin(), (2 * angles).sin() / 2], 1)
    target, points = ring.to(arguments.device), torch.rand(arguments.points, 3).to(arguments.device)

    print(
        f"Sinkhorn divergence before moving: {sinkhorn_divergence(points, target, BLUR, 500):.6f}"
    )
    # GeomLoss keeps whole matrices here.
    if importlib.util.find_spec("geomloss") and arguments.points <= 10_000:
        from geomloss import SamplesLoss

        theirs = SamplesLoss("sinkhorn", p=2, blur=BLUR, scaling=0.995, backend="tensorized")
        print(f"by GeomLoss: {theirs(points, target):.6f}")

    points.requires_grad_()
    # Each point has a mass of 1 / n, so this rate takes it half of its way in a step.
    optimizer = torch.optim.SGD([points], len(points) / 2)
    for _ in range(STEPS):
        optimizer.zero_grad()
        torch.autograd.backward(sinkhorn_divergence(points, target, BLUR))
        optimizer.step()
    print(f"Sinkhorn divergence after moving: {sinkhorn_divergence(points, target, BLUR, 500):.6f}")


if __name__ == "__main__":
    main()
