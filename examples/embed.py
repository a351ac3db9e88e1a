"""Embeds digits, Fashion-MNIST or your own file with UMAP, and draws the result."""

import argparse
import csv
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import user_files
from image_data import FASHION_CLASSES, load_digits, load_fashion
from matplotlib import pyplot
from matplotlib.backend_bases import FigureCanvasBase
from numpy.typing import NDArray

import torch_knn


def load(
    data: str, label_column: str | None, header: bool | None
) -> tuple[NDArray[Any], NDArray[Any] | None]:
    if data == "digits":
        pixels, labels = load_digits()
        return pixels.numpy(), labels.numpy()
    if data == "fashion":
        pixels, labels = load_fashion()
        return pixels.numpy(), np.array(FASHION_CLASSES)[labels.numpy()]
    return user_files.read_rows(data, label_column, header)


@contextmanager
def reading(source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, csv.Error) as error:
        raise SystemExit(f"Cannot read {source}: {error}") from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data",
        default="digits",
        help="digits, fashion, or a .npy, .npz, .pt or CSV file of rows; FILE:NAME picks an array",
    )
    parser.add_argument(
        "--labels",
        help="to colour by: such a file with a label for each row, or a column of the CSV file",
    )
    parser.add_argument(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether a CSV file's first line names the columns; by default, if it has words",
    )
    parser.add_argument("--device", help="by default, the GPU if there is one")
    parser.add_argument("--picture", type=Path, default=Path("demo.png"))
    arguments = parser.parse_args()

    given = arguments.labels
    is_column = (
        given
        and user_files.is_table(arguments.data)
        and not Path(given.partition(":")[0]).is_file()
    )
    with reading(arguments.data):
        rows, labels = load(arguments.data, given if is_column else None, arguments.header)
    if given and not is_column:
        with reading(given):
            labels = user_files.read_labels(given, len(rows))
    if not arguments.picture.parent.is_dir():
        raise SystemExit(f"There is no folder {arguments.picture.parent} for the picture")
    if arguments.picture.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise SystemExit(f"--picture must end in .png, .pdf or .svg, got {arguments.picture}")

    model = torch_knn.UMAP(random_state=0, verbose=True, device=arguments.device)
    start = time.perf_counter()
    try:
        points = model.fit_transform(rows)
    except ValueError as error:
        raise SystemExit(f"Cannot embed {arguments.data}: {error}") from None
    print(f"embedded {len(rows)} rows in {time.perf_counter() - start:.2f} s")

    torch_knn.plot.embedding(points, None if labels is None else user_files.as_measurements(labels))
    pyplot.savefig(arguments.picture, dpi=120)
    print(f"wrote {arguments.picture}")


if __name__ == "__main__":
    main()
