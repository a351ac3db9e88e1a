"""Drives CMake; CMakeLists.txt is the build."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path(__file__).resolve().parent


def find_tool(name: str) -> str | None:
    """Looks beside the interpreter too, since its environment need not be activated."""
    return shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)


class CMakeBuild(build_ext):  # type: ignore[misc]
    def run(self) -> None:
        cmake = find_tool("cmake")
        if cmake is None:
            sys.exit("torch_knn needs CMake 3.25 or later to build: pip install cmake ninja")
        package = Path(self.get_ext_fullpath("torch_knn._C")).resolve().parent
        build = Path(os.environ.get("TORCH_KNN_BUILD_DIR") or self.build_temp)
        options = [
            "-DTORCH_KNN_PYTHON=ON",
            f"-DTORCH_KNN_CUDA={os.environ.get('TORCH_KNN_CUDA', 'AUTO')}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DCMAKE_PREFIX_PATH={torch.utils.cmake_prefix_path}",
        ]
        if ninja := find_tool("ninja"):
            options += ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}"]
        # The cache may describe another environment. Without it, objects are still reused.
        (build / "CMakeCache.txt").unlink(missing_ok=True)
        jobs = os.environ.get("MAX_JOBS", str(len(os.sched_getaffinity(0))))
        subprocess.run([cmake, "-S", SOURCE, "-B", build, *options], check=True)
        subprocess.run([cmake, "--build", build, "--parallel", jobs], check=True)
        subprocess.run([cmake, "--install", build, "--prefix", package], check=True)


setup(ext_modules=[Extension("torch_knn._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
