"""Trains an encoder by a soft nearest-neighbour loss, on all training images in every step.

With Fashion-MNIST, one float32 matrix of their distances would take 13 GiB.
"""

import argparse
import time

import torch
from torch import Tensor
from train_encoder import RECIPES, accuracy

import torch_knn
from torch_knn.diagnostics import can_use_cuda

CODE_SIZE = 32


def soft_neighbor_loss(codes: Tensor, labels: Tensor, temperature: Tensor) -> Tensor:
    """Minus the log of the chance that a row picks a neighbour with its own label.

    Each row picks any other with a chance in proportion to exp(-distance / temperature).
    """
    to_all = torch_knn.softmin(codes, codes, temperature, "cosine", exclude_diagonal=True)
    to_own = torch_knn.softmin(
        codes,
        codes,
        temperature,
        "cosine",
        query_group=labels,
        corpus_group=labels,
        same_group=True,
        exclude_diagonal=True,
    )
    # A row that is alone in its class has nothing to pick, and its softmin is infinite.
    gaps = (to_own - to_all).where(to_own.isfinite(), 0)
    return gaps.mean() / temperature


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", choices=RECIPES, default="digits")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--device", default="cuda" if can_use_cuda() else "cpu")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    recipe = RECIPES[arguments.data]
    images, labels = (part.to(arguments.device) for part in recipe.load())
    batch = len(images) - recipe.held_out
    encoder = torch.nn.Sequential(
        torch.nn.Linear(images.shape[1], 256), torch.nn.GELU(), torch.nn.Linear(256, CODE_SIZE)
    ).to(arguments.device)

    def report(stage: str) -> None:
        with torch.no_grad():
            codes = torch.nn.functional.normalize(encoder(images))
        print(f"held-out kNN accuracy {stage}: {accuracy(codes, labels, recipe.held_out):.4f}")

    report("before training")
    temperature = torch.tensor(0.1)
    optimizer = torch.optim.Adam(encoder.parameters(), 3e-3)
    start = time.perf_counter()
    for step in range(1, arguments.steps + 1):
        loss = soft_neighbor_loss(encoder(images[:batch]), labels[:batch], temperature)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        if step in (1, arguments.steps):
            print(f"loss at step {step}: {loss.item():.4f}")
    print(f"trained in {time.perf_counter() - start:.1f} s on batches of {batch:,} rows")
    if images.is_cuda:
        print(f"the GPU's peak memory: {torch.cuda.max_memory_allocated() / 2**20:.0f} MiB")
    print(f"one matrix of their distances: {4 * batch**2 / 2**20:.0f} MiB")
    report("after training")


if __name__ == "__main__":
    main()
