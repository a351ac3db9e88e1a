"""A retrieval layer whose keys are trained through an index, and saved for examples/cpp."""

import argparse
from pathlib import Path
from typing import Any

import image_data
import torch
from torch import Tensor

import torch_knn

KEYS = 200
STEPS = 300
STEPS_BETWEEN_REBUILDS = 25


class Retrieval(torch.nn.Module):
    """Class probabilities, voted by the nearest keys. Each key has a fixed class."""

    def __init__(self, keys: Tensor, classes: Tensor, k: int = 16) -> None:
        super().__init__()
        self.k = k
        self.keys = torch.nn.Parameter(keys)
        self.classes = torch.nn.Buffer(torch.nn.functional.one_hot(classes).float())
        self.temperature = torch.nn.Parameter(torch.tensor(0.3))
        self.index = torch_knn.IVFIndex.build(keys)

    def forward(self, x: Tensor) -> Tensor:
        # The index shortlists by the keys as they were; the live keys decide, and get gradients.
        found = self.index.search(x, self.k, corpus=self.keys)
        weights = torch_knn.neighbor_weights(found.distances, self.temperature)
        return torch_knn.aggregate_neighbors(self.classes, found.indices, weights)


def accuracy(model: torch.nn.Module, images: Tensor, labels: Tensor) -> float:
    return float((model(images).argmax(1) == labels).float().mean())


def train(model: Retrieval, images: Tensor, labels: Tensor) -> None:
    optimizer = torch.optim.Adam([model.keys], lr=0.02)
    for step in range(1, STEPS + 1):
        batch = torch.randint(len(images), (256,), device=images.device)
        loss = torch.nn.functional.nll_loss((model(images[batch]) + 1e-6).log(), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % STEPS_BETWEEN_REBUILDS == 0:
            model.index.rebuild(model.keys)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", default="cuda" if torch_knn.diagnostics.can_use_cuda() else "cpu"
    )
    parser.add_argument("--export", type=Path, help="where to save the model as TorchScript")
    arguments = parser.parse_args()
    jit: Any = torch.jit
    if arguments.export and not hasattr(jit, "script"):
        parser.exit(1, f"torch {torch.__version__} has no torch.jit.script: use 2.15 or earlier.\n")

    torch.manual_seed(0)
    images, labels = (part.to(arguments.device) for part in image_data.load_digits())
    keys = images[:1500].mean(0).cpu() + 0.1 * torch.randn(KEYS, images.shape[1])
    model = Retrieval(keys, torch.arange(KEYS) % 10).to(arguments.device)
    print(f"held-out accuracy before training: {accuracy(model, images[1500:], labels[1500:]):.4f}")
    train(model, images[:1500], labels[:1500])
    print(f"held-out accuracy after training: {accuracy(model, images[1500:], labels[1500:]):.4f}")
    if arguments.export:
        jit.script(model.cpu()).save(str(arguments.export))
        print(f"wrote {arguments.export}")


if __name__ == "__main__":
    main()
