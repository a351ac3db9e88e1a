import fcntl
import gc
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from devices import POSES, cuda_paths, on_cuda, pose_as
from oracle import METRICS, PRODUCT_METRICS

from torch_knn import diagnostics


def pytest_addoption(parser):
    parser.addoption("--pose-as", choices=POSES, help="make the GPU act as this smaller card")


def pytest_configure(config):
    pose_as(config.getoption("--pose-as"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not diagnostics.can_use_cuda():
        pytest.skip("needs a GPU and a CUDA build")
    if item.get_closest_marker("torchscript") and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no torch.jit.script")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _keep_thread_count():
    """numba, under umap-learn and scanpy, raises it. Parallel test processes would then crawl."""
    before = torch.get_num_threads()
    yield
    if torch.get_num_threads() != before:
        torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def _share_gpu_memory(request):
    """Parallel test processes take turns with huge tests, and keep no large cache afterwards."""
    with ExitStack() as stack:
        if needed := request.node.get_closest_marker("gpu_memory"):
            (gibibytes,) = needed.args
            if torch.cuda.mem_get_info()[1] < gibibytes << 30:
                pytest.skip(f"needs a GPU of {gibibytes} GiB")
            lock = Path(tempfile.gettempdir(), "torch_knn-tests.lock")
            fcntl.flock(stack.enter_context(lock.open("w")), fcntl.LOCK_EX)
        yield
        if torch.cuda.memory_reserved() > 1 << 30:
            gc.collect()
            torch.cuda.empty_cache()


@pytest.fixture(params=["cpu", on_cuda("cuda")])
def device(request):
    return request.param


@pytest.fixture(
    params=[
        "cpu-direct",
        "cpu-filter",
        on_cuda("cuda-direct"),
        on_cuda("cuda-mma"),
        on_cuda("cuda-wgmma"),
        on_cuda("cuda-int8"),
        on_cuda("cuda-fused"),
        on_cuda("cuda-stream"),
        on_cuda("cuda-matrix"),
        on_cuda("cuda-skip"),
    ]
)
def backend(request):
    """A device, with its searches forced down each of its paths in turn."""
    device, path = request.param.split("-")
    if device == "cuda" and path not in cuda_paths():
        pytest.skip("this GPU lacks the path")
    with diagnostics.force_path(path):
        yield device


@pytest.fixture(params=PRODUCT_METRICS)
def metric(request):
    """Those that have a filter."""
    return request.param


@pytest.fixture(params=METRICS)
def real_metric(request):
    return request.param


@pytest.fixture
def several_threads():
    torch.set_num_threads(max(torch.get_num_threads(), 3))


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def compile_afresh():
    """A cached graph would hide a change in the operators."""
    import torch._functorch.config
    import torch._inductor.config

    torch.compiler.reset()
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


@pytest.fixture(params=["dynamo", pytest.param("torchscript", marks=pytest.mark.torchscript)])
def exporter(request):
    """Each of torch's two ONNX exporters."""
    return request.param
