"""Trains an encoder so that an image's nearest neighbours share its label."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import image_data
import torch
from matplotlib.figure import Figure
from torch import Tensor

import torch_knn
from torch_knn.diagnostics import can_use_cuda

K = 32
CLASSES = 10
TEMPERATURE = torch.tensor(0.5)


class Recipe(NamedTuple):
    load: Callable[[], tuple[Tensor, Tensor]]
    held_out: int  # The last rows.
    code_size: int
    batch: int
    steps: int


RECIPES = {
    "digits": Recipe(image_data.load_digits, held_out=450, code_size=2, batch=512, steps=600),
    "fashion": Recipe(
        image_data.load_fashion, held_out=10_000, code_size=32, batch=8192, steps=1000
    ),
}


def knn_loss(query: Tensor, labels: Tensor, corpus: Tensor, corpus_labels: Tensor) -> Tensor:
    """Minus the log of the weight that each query gives to neighbours with its own label."""
    distances, indices = torch.ops.torch_knn.knn(query, corpus, K)
    weights = torch.ops.torch_knn.neighbor_weights(distances, TEMPERATURE)
    classes = torch.nn.functional.one_hot(corpus_labels, CLASSES).float()
    chances = torch.ops.torch_knn.aggregate_neighbors(classes, indices, weights)
    loss: Tensor = torch.nn.functional.nll_loss((chances + 1e-3).log(), labels)
    return loss


def train(encoder: torch.nn.Module, images: Tensor, labels: Tensor, steps: int, batch: int) -> None:
    optimizer = torch.optim.AdamW(encoder.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    for step in range(1, steps + 1):
        rows = torch.randperm(len(images), device=images.device)[:batch]
        # One half of the batch looks for neighbours in the other. Gradients reach both.
        query, corpus = encoder(images[rows]).chunk(2)
        query_labels, corpus_labels = labels[rows].chunk(2)
        loss = knn_loss(query, query_labels, corpus, corpus_labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % max(1, steps // 5) == 0:
            print(f"step {step:5}  loss {loss.item():.3f}")


def accuracy(codes: Tensor, labels: Tensor, held_out: int) -> float:
    """Of a vote among each held-out row's 10 nearest training rows."""
    found = torch_knn.knn(codes[-held_out:], codes[:-held_out], 10)
    votes = torch_knn.gather_neighbors(labels[:-held_out], found.indices).mode(1).values
    return (votes == labels[-held_out:]).float().mean().item()


def plot(panels: dict[str, Tensor], labels: Tensor, path: Path) -> None:
    figure = Figure(figsize=(10, 5.2), layout="constrained")
    figure.suptitle("Held-out images, on the first two principal components of their codes")
    for index, (title, codes) in enumerate(panels.items()):
        x, y = torch.pca_lowrank(codes, niter=10)[0].T[:2].cpu()
        axes = figure.add_subplot(1, len(panels), index + 1, title=title, xticks=[], yticks=[])
        dots = axes.scatter(x, y, c=labels.cpu(), cmap="tab10", s=min(16, 20_000 / len(x)))
    figure.legend(*dots.legend_elements(), title="label", loc="outside right center")
    figure.savefig(path, dpi=120)
    print(f"wrote {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", choices=RECIPES, default="digits")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--device", default="cuda" if can_use_cuda() else "cpu")
    parser.add_argument("--picture", type=Path, help="where to draw the codes, before and after")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    recipe = RECIPES[arguments.data]
    held_out, steps = recipe.held_out, arguments.steps or recipe.steps
    images, labels = (part.to(arguments.device) for part in recipe.load())
    encoder = torch.nn.Sequential(
        torch.nn.Dropout(0.1),
        torch.nn.Linear(images.shape[1], 512),
        torch.nn.GELU(),
        torch.nn.Linear(512, 256),
        torch.nn.GELU(),
        torch.nn.Linear(256, recipe.code_size),
    ).to(arguments.device)
    panels = {}

    def evaluate(stage: str) -> None:
        with torch.no_grad():
            codes = encoder.eval()(images)
        score = accuracy(codes, labels, held_out)
        print(f"held-out kNN accuracy of {recipe.code_size}-D codes {stage}: {score:.4f}")
        panels[f"{stage}: kNN accuracy {score:.1%}"] = codes[-held_out:]

    print(f"held-out kNN accuracy of raw pixels: {accuracy(images, labels, held_out):.4f}")
    evaluate("before training")
    start = time.perf_counter()
    train(encoder.train(), images[:-held_out], labels[:-held_out], steps, recipe.batch)
    print(f"trained in {time.perf_counter() - start:.1f} s on {arguments.device}")
    evaluate("after training")
    if arguments.picture:
        plot(panels, labels[-held_out:], arguments.picture)


if __name__ == "__main__":
    main()
