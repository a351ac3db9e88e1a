"""Embeds digits, Fashion-MNIST or your own .npy file with UMAP, and draws the result."""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
from image_data import FASHION_CLASSES, load_digits, load_fashion
from matplotlib import pyplot
from numpy.typing import NDArray

import torch_knn


def read_array(path: str) -> NDArray[Any]:
    try:
        with Path(path).open("rb") as file:
            return np.lib.format.read_array(file)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot read {path} as a .npy file: {error}") from None


def load(data: str) -> tuple[NDArray[Any], NDArray[Any] | None]:
    if data == "digits":
        pixels, labels = load_digits()
        return pixels.numpy(), labels.numpy()
    if data == "fashion":
        pixels, labels = load_fashion()
        return pixels.numpy(), np.array(FASHION_CLASSES)[labels.numpy()]
    rows = read_array(data)
    return rows.reshape(len(rows), -1) if rows.ndim > 2 and rows.size else rows, None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="digits", help="digits, fashion or a .npy file of rows")
    parser.add_argument("--labels", help="a .npy file with a label for each row, to colour by")
    parser.add_argument("--device", help="by default, the GPU if there is one")
    parser.add_argument("--picture", type=Path, default=Path("demo.png"))
    arguments = parser.parse_args()

    rows, labels = load(arguments.data)
    if arguments.labels:
        labels = read_array(arguments.labels)
        if labels.shape != rows.shape[:1]:
            raise SystemExit(f"--labels must have shape {rows.shape[:1]}, got {labels.shape}")
    if not arguments.picture.parent.is_dir():
        raise SystemExit(f"There is no folder {arguments.picture.parent} for the picture")

    model = torch_knn.UMAP(random_state=0, verbose=True, device=arguments.device)
    start = time.perf_counter()
    try:
        points = model.fit_transform(rows)
    except ValueError as error:
        raise SystemExit(f"Cannot embed {arguments.data}: {error}") from None
    print(f"embedded {len(rows)} rows in {time.perf_counter() - start:.2f} s")

    torch_knn.plot.embedding(points, labels)
    pyplot.savefig(arguments.picture, dpi=120)
    print(f"wrote {arguments.picture}")


if __name__ == "__main__":
    main()
