"""Fits a padded batch of point clouds to another by a Chamfer loss."""

import argparse
import math
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import torch_knn

STEPS = 300


def shapes() -> list[Tensor]:
    """A torus, a helix and a saddle, each with its own number of points."""
    around, across = 2 * math.pi * torch.rand(2, 2000)
    ring = 1 + 0.3 * across.cos()
    torus = torch.stack([ring * around.cos(), ring * around.sin(), 0.3 * across.sin()], 1)
    height = torch.linspace(-1, 1, 800)
    helix = torch.stack([(9 * height).cos(), (9 * height).sin(), height], 1)
    x, y = 2 * torch.rand(2, 1400) - 1
    return [torus, helix, torch.stack([x, y, x * x - y * y], 1)]


def padded(clouds: list[Tensor], device: str) -> tuple[Tensor, Tensor]:
    """Points `[items, most, 3]`, and a mask of the real ones."""
    masks = [torch.ones(len(cloud), dtype=torch.bool) for cloud in clouds]
    return pad_sequence(clouds, batch_first=True).to(device), pad_sequence(
        masks, batch_first=True
    ).to(device)


def chamfer(x: Tensor, x_mask: Tensor, y: Tensor, y_mask: Tensor) -> Tensor:
    """The mean squared distance to the other cloud's nearest point, both ways."""

    def one_way(query: Tensor, query_mask: Tensor, corpus: Tensor, corpus_mask: Tensor) -> Tensor:
        found = torch_knn.knn(
            query, corpus, 1, "sqeuclidean", query_mask=query_mask, corpus_mask=corpus_mask
        )
        # A masked query's distance is infinite.
        return found.distances[..., 0].where(query_mask, 0).sum(1) / query_mask.sum(1)

    return (one_way(x, x_mask, y, y_mask) + one_way(y, y_mask, x, x_mask)).mean()


def draw(stages: dict[str, tuple[Tensor, Tensor]], path: Path) -> None:
    figure = Figure(figsize=(10, 10), layout="constrained")
    grid = figure.subplots(3, len(stages), subplot_kw={"projection": "3d"})
    for column, (title, (clouds, masks)) in zip(grid.T, stages.items(), strict=True):
        column[0].set_title(title)
        for ax, cloud, mask in zip(column, clouds.detach().cpu(), masks.cpu(), strict=True):
            ax.scatter(*cloud[mask].T, c=cloud[mask][:, 2], s=3)
            ax.set(xlim=(-1, 1), ylim=(-1, 1), zlim=(-1, 1))
            ax.set_axis_off()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", default="cuda" if torch_knn.diagnostics.can_use_cuda() else "cpu"
    )
    parser.add_argument("--picture", type=Path)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    target = padded(shapes(), arguments.device)
    spheres = [torch.nn.functional.normalize(torch.randn(size, 3)) for size in (1500, 1000, 1200)]
    start, mask = padded(spheres, arguments.device)
    points = start.clone().requires_grad_()

    print(f"Chamfer distance before fitting: {chamfer(start, mask, *target):.5f}")
    optimizer = torch.optim.Adam([points], 0.02)
    for _ in range(STEPS):
        optimizer.zero_grad()
        chamfer(points, mask, *target).backward()
        optimizer.step()
    print(f"Chamfer distance after fitting: {chamfer(points.detach(), mask, *target):.5f}")
    if arguments.picture:
        draw(
            {"start": (start, mask), "fitted": (points, mask), "target": target}, arguments.picture
        )


if __name__ == "__main__":
    main()
