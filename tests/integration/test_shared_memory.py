"""Every kernel's shared memory fits each card that may launch it. No GPU is needed."""

import os
import re
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import pytest

from torch_knn._library import BUILD, PACKAGE

KIB = 1024
# The most for one thread block, by compute capability: "Technical Specifications" in NVIDIA's CUDA
# programming guide.
LIMITS = {70: 96, 72: 96, 75: 64, 80: 163, 86: 99, 87: 163, 88: 99, 89: 99, 90: 227}
LIMITS |= {100: 227, 103: 227, 110: 227, 120: 99, 121: 99}
WARP = 32


@dataclass
class Kernel:
    name: str
    architecture: str
    static_bytes: int
    most_threads: int

    def cards(self):
        """Code such as sm_90a serves one card. Other code, or its PTX, serves all later ones."""
        number = int(self.architecture.rstrip("af"))
        if self.architecture.endswith("a"):
            return [number]
        return [card for card in LIMITS if card >= number]


def output_of(*command, text=None):
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


@pytest.fixture(scope="module")
def library():
    if not BUILD.cuda:
        pytest.skip("needs a CUDA build")
    return PACKAGE / "lib/libtorch_knn.so"


def kernels_of(cubin):
    architecture = re.match(r"\w+", cubin)[0]
    # From sm_90 on, a section includes the system's own KiB, which the limits leave out.
    reserved = KIB * (int(architecture.rstrip("af")) >= 90)
    sections = re.findall(r"^ *\w+ +\w+ +(\w+) .* NOBITS .* \.nv\.shared\.(_Z\w+)$", cubin, re.M)
    sizes = {name: int(size, 16) - reserved for size, name in sections}
    for name, attributes in re.findall(r"^\.nv\.info\.(_Z\w+)\n((?:\t.*\n)+)", cubin, re.M):
        bound = re.search(r"EIATTR_MAX_THREADS\n.*\n\tValue:\t(\w+)", attributes)
        yield Kernel(name, architecture, sizes.get(name, 0), int(bound[1], 16) if bound else 1024)


@pytest.fixture(scope="module")
def kernels(library):
    folders = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin"), os.environ["PATH"]
    cuobjdump = shutil.which("cuobjdump", path=os.pathsep.join(map(str, folders)))
    cubins = output_of(cuobjdump, "-elf", library).split("\narch = sm_")[1:]
    found = [kernel for cubin in cubins for kernel in kernels_of(cubin)]
    names = output_of("c++filt", text="\n".join(kernel.name for kernel in found)).splitlines()
    for kernel, name in zip(found, names, strict=True):
        kernel.name = name
    return found


@pytest.fixture(scope="module")
def dynamic_bytes(library):
    pattern = r"SharedMemoryKernel<&(.*), (\d+)>::is_allowed"
    found = re.findall(pattern, output_of("nm", "--demangle", library))
    return {name: int(size) for name, size in found}


def key_of(kernel):
    """Its address as a template argument: with its signature if it is a template itself."""
    if kernel.name.startswith("void "):
        return f"({kernel.name})"
    return re.match(r"(\(anonymous namespace\)|[^(])*", kernel.name)[0]


def test_every_kernel_fits_every_card_that_may_launch_it(kernels, dynamic_bytes):
    assert set(dynamic_bytes) <= {key_of(kernel) for kernel in kernels}
    assert max(dynamic_bytes.values()) > 64 * KIB
    assert max(kernel.static_bytes for kernel in kernels) > 16 * KIB
    needs = [
        (kernel, kernel.static_bytes + dynamic_bytes.get(key_of(kernel), 0))
        for kernel in kernels
        # A kernel that is bounded to one warp has no body here, and is never launched.
        if kernel.most_threads > WARP
    ]
    assert [
        f"{kernel.name} needs {size} bytes on sm_{card}"
        for kernel, size in needs
        for card in kernel.cards()
        if size > LIMITS[card] * KIB
    ] == []


def test_no_launch_takes_dynamic_shared_memory_unseen():
    launches = {
        path.name: re.findall(r"<<<(.*?)>>>", path.read_text(), re.DOTALL)
        for path in (Path(__file__).parents[2] / "csrc").rglob("*.cu*")
    }
    assert {
        name
        for name, found in launches.items()
        if not all(re.search(r", 0,\s+device\.stream$", launch) for launch in found)
    } == {"shared_memory.cuh"}
