"""Saves a kNN classifier of digits as TorchScript, for examples/cpp to load."""

import argparse
from pathlib import Path
from typing import Any

import image_data
import torch
from torch import Tensor

import torch_knn


class Classifier(torch.nn.Module):
    """Class probabilities from the nearest stored rows, differentiable in the input."""

    def __init__(self, rows: Tensor, labels: Tensor, k: int = 8) -> None:
        super().__init__()
        self.rows = torch.nn.Parameter(rows.clone())
        self.classes = torch.nn.Buffer(torch.nn.functional.one_hot(labels).float())
        self.temperature = torch.nn.Parameter(torch.tensor(0.2))
        self.search = torch_knn.nn.KNN(k)

    def forward(self, x: Tensor) -> Tensor:
        found = self.search(x, self.rows)
        weights = torch_knn.neighbor_weights(found.distances, self.temperature)
        return torch_knn.aggregate_neighbors(self.classes, found.indices, weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    path = parser.parse_args().path

    jit: Any = torch.jit
    if not hasattr(jit, "script"):
        parser.exit(1, f"torch {torch.__version__} has no torch.jit.script: use 2.15 or earlier.\n")

    images, labels = image_data.load_digits()
    jit.script(Classifier(images[:1500], labels[:1500])).save(str(path))

    predicted = jit.load(path)(images[1500:]).argmax(1)
    accuracy = (predicted == labels[1500:]).float().mean().item()
    print(f"wrote {path}; reloaded, its held-out accuracy is {accuracy:.4f}")


if __name__ == "__main__":
    main()
