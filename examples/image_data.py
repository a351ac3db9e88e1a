"""Labelled images as rows of pixels in [0, 1]."""

import gzip
import os
from pathlib import Path

import sklearn.datasets
import torch
from torch import Tensor

FASHION_CLASSES = (
    "T-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "ankle boot",
)


def load_digits() -> tuple[Tensor, Tensor]:
    """1,797 handwritten digits from the UCI repository, as bundled with scikit-learn."""
    pixels, labels = sklearn.datasets.load_digits(return_X_y=True)
    return torch.from_numpy(pixels).float() / 16, torch.from_numpy(labels)


def load_fashion() -> tuple[Tensor, Tensor]:
    """Fashion-MNIST (Zalando Research, MIT licence): 60,000 training, then 10,000 test images."""
    folder = Path(os.environ.get("FASHION_MNIST_DIR", "/usr/share/datasets/fashion-mnist"))

    def read(kind: str, header_bytes: int) -> Tensor:
        content = bytearray()
        for split in ("train", "t10k"):
            path = folder / f"{split}-{kind}-ubyte.gz"
            if not path.is_file():
                raise SystemExit(
                    f"{path} is missing. Install the Debian package dataset-fashion-mnist, "
                    "or set FASHION_MNIST_DIR to a folder with Fashion-MNIST's four .gz files."
                )
            content += gzip.decompress(path.read_bytes())[header_bytes:]
        return torch.frombuffer(content, dtype=torch.uint8)

    return read("images-idx3", 16).view(-1, 28 * 28).float() / 255, read("labels-idx1", 8).long()
