"""Drives CMake; CMakeLists.txt is the build."""

import os
import re
import shutil
import site
import subprocess
import sys
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path(__file__).resolve().parent
OLDEST_TORCH = (2, 11)
ANY_TORCH = "torch>={}.{}".format(*OLDEST_TORCH)


@dataclass(frozen=True)
class Torch:
    prefix: Path
    version: tuple[int, int]


def find_torch() -> Torch | None:
    """A build serves one minor version, so it must use the torch that is already installed.

    Build isolation only takes that off the import path.
    """
    folders = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    hidden = PathFinder.find_spec("torch", [*folders, *site.getsitepackages()])
    for spec in (find_spec("torch"), hidden):
        if spec is None or spec.origin is None:
            continue
        prefix = Path(spec.origin).parent / "share" / "cmake"
        text = (prefix / "Torch" / "TorchConfigVersion.cmake").read_text()
        major, minor = map(int, re.findall(r'PACKAGE_VERSION "(\d+)\.(\d+)', text)[0])
        if (major, minor) >= OLDEST_TORCH:
            return Torch(prefix, (major, minor))
    return None


def find_tool(name: str) -> str | None:
    """Looks beside the interpreter too, since its environment need not be activated."""
    return shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)


TORCH = find_torch()


class CMakeBuild(build_ext):  # type: ignore[misc]
    def run(self) -> None:
        cmake = find_tool("cmake")
        if cmake is None:
            sys.exit("torch_knn needs CMake 3.25 or later to build: pip install cmake ninja")
        if TORCH is None:
            sys.exit(f"torch_knn needs torch to build: pip install '{ANY_TORCH}'")
        package = Path(self.get_ext_fullpath("torch_knn._C")).resolve().parent
        build = Path(os.environ.get("TORCH_KNN_BUILD_DIR") or self.build_temp)
        options = [
            "-DTORCH_KNN_PYTHON=ON",
            f"-DTORCH_KNN_CUDA={os.environ.get('TORCH_KNN_CUDA', 'AUTO')}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DCMAKE_PREFIX_PATH={TORCH.prefix}",
        ]
        if ninja := find_tool("ninja"):
            options += ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}"]
        # The cache may describe another environment. Without it, objects are still reused.
        (build / "CMakeCache.txt").unlink(missing_ok=True)
        jobs = os.environ.get("MAX_JOBS", str(len(os.sched_getaffinity(0))))
        subprocess.run([cmake, "-S", SOURCE, "-B", build, *options], check=True)
        subprocess.run([cmake, "--build", build, "--parallel", jobs], check=True)
        subprocess.run([cmake, "--install", build, "--prefix", package], check=True)


setup(
    ext_modules=[Extension("torch_knn._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    setup_requires=[] if TORCH else [ANY_TORCH],
    install_requires=[
        "torch=={}.{}.*".format(*TORCH.version) if TORCH else ANY_TORCH,
        "numpy",
        "safetensors",
        "scikit-learn>=1.6",
        "scipy",
        "tqdm",
    ],
)
