"""Loads the compiled library, once it is known to suit the installed torch."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import torch

PACKAGE = Path(__file__).resolve().parent
LOADING_PROCESS = os.getpid()
REBUILD = "pip install --no-build-isolation --force-reinstall --no-deps ."


@dataclass(frozen=True)
class Build:
    version: str
    torch: str  # Major and minor: a build serves one minor version.
    cuda: str  # The toolkit's version; empty in a build for the CPU only.
    architectures: str


def _read_build() -> Build:
    try:
        return Build(**json.loads((PACKAGE / "lib" / "build.json").read_text()))
    except FileNotFoundError:
        raise ImportError(
            f"torch_knn in {PACKAGE} has not been built. In its source folder, run `make`; "
            "or, if it is installed elsewhere, start Python from another folder."
        ) from None


def _load(build: Build) -> None:
    installed = ".".join(torch.__version__.split(".")[:2])
    if installed != build.torch:
        raise ImportError(
            f"torch_knn was built for torch {build.torch}, but torch {torch.__version__} is "
            f"installed. To rebuild it, run in its source folder: {REBUILD}"
        )
    if build.cuda and torch.version.cuda is None:
        raise ImportError(
            f"torch_knn was built for torch with CUDA, but torch {torch.__version__} has none. "
            f"To rebuild it, run in its source folder: {REBUILD}"
        )
    torch.ops.load_library(str(PACKAGE / "lib" / "libtorch_knn.so"))


BUILD = _read_build()
_load(BUILD)
