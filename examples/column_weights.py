"""Learns a weight for each column through a UMAP layout, on digits with 64 columns of noise."""

import argparse
from pathlib import Path

import torch
from image_data import load_digits
from matplotlib import pyplot
from torch import Tensor

import torch_knn

TRAINING_ROWS = 1000
STEPS = 20


def class_loss(layout: Tensor, labels: Tensor) -> Tensor:
    """Low if the points near each point are of its class."""
    others = ~torch.eye(len(layout), dtype=torch.bool, device=layout.device)
    nearness = others / (1 + torch_knn.pairwise_distance(layout, metric="sqeuclidean"))
    return -((nearness * (labels[:, None] == labels)).sum(1) / nearness.sum(1)).log().mean()


def learn_weights(rows: Tensor, labels: Tensor) -> Tensor:
    log_weights = torch.zeros(rows.shape[1], device=rows.device, requires_grad=True)
    optimizer, anchor = torch.optim.Adam([log_weights], 0.1), None
    for _ in range(STEPS):
        layout = torch_knn.umap.embed(rows * log_weights.exp(), anchor=anchor)
        optimizer.zero_grad()
        torch.autograd.backward(class_loss(layout, labels))
        optimizer.step()
        anchor = layout.detach()
    return log_weights.detach().exp()


def accuracy(layout: Tensor, labels: Tensor) -> float:
    votes = labels[torch_knn.knn_graph(layout, 5).indices].mode(1).values
    return float((votes == labels).double().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", default="cuda" if torch_knn.diagnostics.can_use_cuda() else "cpu"
    )
    parser.add_argument("--picture", type=Path)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    pixels, labels = load_digits()
    order = torch.randperm(len(pixels))
    rows = torch.cat([pixels, 0.75 * torch.randn_like(pixels)], 1)[order].to(arguments.device)
    labels = labels[order].to(arguments.device)
    weights = learn_weights(rows[:TRAINING_ROWS], labels[:TRAINING_ROWS])

    # The weights are judged by ordinary fits of rows that training never saw.
    rows, labels = rows[TRAINING_ROWS:], labels[TRAINING_ROWS:]
    fit = torch_knn.UMAP(random_state=0).fit_transform
    layouts = {"before": fit(rows), "after": fit(rows * weights)}
    for name, layout in layouts.items():
        print(f"accuracy {name} training: {accuracy(layout, labels):.3f}")

    if arguments.picture:
        figure, (*maps, bars) = pyplot.subplots(1, 3, figsize=(12, 3.6), layout="constrained")
        for axes, (name, layout) in zip(maps, layouts.items(), strict=True):
            torch_knn.plot.embedding(layout, labels, axes).set_title(f"Unseen rows {name} training")
        for name, columns in (("pixels", range(64)), ("noise", range(64, 128))):
            bars.bar(columns, weights[columns].cpu(), width=1, label=name)
        bars.set(title="Learned weights", xlabel="column")
        bars.legend()
        figure.savefig(arguments.picture)


if __name__ == "__main__":
    main()
