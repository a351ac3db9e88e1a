"""Follows the gradient of a digit's place in a fitted UMAP back to its pixels."""

import argparse
from pathlib import Path

import torch
from image_data import load_digits
from matplotlib import pyplot

import torch_knn

STEP = 0.02


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", default="cuda" if torch_knn.diagnostics.can_use_cuda() else "cpu"
    )
    parser.add_argument("--picture", type=Path)
    arguments = parser.parse_args()

    pixels, _ = load_digits()
    unseen, training = pixels[:6].to(arguments.device), pixels[6:].to(arguments.device)
    embed = torch_knn.UMAP(random_state=0).fit(training).to_module()

    unseen.requires_grad_()
    places = embed(unseen)
    # Rows are embedded independently, so one backward pass serves them all.
    (rightward,) = torch.autograd.grad(places[:, 0].sum(), unseen)
    unseen, places = unseen.detach(), places.detach()

    nudge = STEP * torch.nn.functional.normalize(rightward)
    print(f"predicted move to the right: {(rightward * nudge).sum(1).median():.5f}")
    print(f"actual move to the right: {(embed(unseen + nudge) - places)[:, 0].median():.5f}")

    if arguments.picture:
        figure, axes = pyplot.subplots(2, len(unseen), figsize=(9, 3.4), layout="constrained")
        figure.suptitle("More ink moves a digit right where red, and left where blue")
        for image, gradient, (above, below) in zip(
            unseen.cpu(), rightward.cpu(), axes.T, strict=True
        ):
            limit = float(gradient.abs().max())
            above.imshow(image.view(8, 8), cmap="gray_r")
            below.imshow(gradient.view(8, 8), cmap="RdBu_r", vmin=-limit, vmax=limit)
        pyplot.setp(axes, xticks=[], yticks=[])
        figure.savefig(arguments.picture)


if __name__ == "__main__":
    main()
