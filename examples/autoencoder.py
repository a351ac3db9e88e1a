"""Trains an autoencoder of digits with and without a UMAP term, and compares their 2-D codes."""

import argparse
from pathlib import Path

import torch
from image_data import load_digits
from matplotlib import pyplot
from torch import Tensor, nn

import torch_knn

STEPS = 600
BATCH_SIZE = 512


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 128), nn.SiLU(), nn.Linear(128, 128), nn.SiLU(), nn.Linear(128, outputs)
    )


def train(pixels: Tensor, umap_weight: float) -> tuple[Tensor, float]:
    """Returns the codes and the reconstruction's mean squared error."""
    torch.manual_seed(0)
    encoder, decoder = network(64, 2).to(pixels.device), network(2, 64).to(pixels.device)
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 1e-2)
    umap_loss = torch_knn.nn.UMAPLoss(n_neighbors=8)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in range(STEPS):
        batch = pixels[torch.randperm(len(pixels))[:BATCH_SIZE]]
        codes = encoder(batch)
        error = nn.functional.mse_loss(decoder(codes), batch)
        optimizer.zero_grad()
        (error + umap_weight * umap_loss(batch, codes)).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        codes = encoder(pixels)
        return codes, nn.functional.mse_loss(decoder(codes), pixels).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", default="cuda" if torch_knn.diagnostics.can_use_cuda() else "cpu"
    )
    parser.add_argument("--picture", type=Path)
    arguments = parser.parse_args()

    pixels, labels = (part.to(arguments.device) for part in load_digits())
    pixels = (pixels - pixels.mean(0)) / pixels.std()
    _, axes = pyplot.subplots(1, 2, figsize=(12, 5), layout="constrained")
    for ax, (name, umap_weight) in zip(axes, [("plain", 0.0), ("with UMAP", 0.3)], strict=True):
        codes, error = train(pixels, umap_weight)
        neighbors = torch_knn.knn_graph(codes, 10).indices
        agreement = (labels[neighbors] == labels[:, None]).float().mean()
        print(f"{name}: {agreement:.3f} of neighbours are the same digit; error {error:.4f}")
        torch_knn.plot.embedding(codes, labels, ax).set_title(name)
    if arguments.picture:
        pyplot.savefig(arguments.picture)


if __name__ == "__main__":
    main()
