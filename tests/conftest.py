import os

import pytest
import torch
from hypothesis import HealthCheck, settings
from oracle import METRICS, PRODUCT_METRICS

from torch_knn import diagnostics
from torch_knn._library import BUILD

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("TORCH_KNN_TEST_EXAMPLES", "150")),
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def on_cuda(*values):
    return pytest.param(*values, marks=pytest.mark.cuda)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not diagnostics.can_use_cuda():
        pytest.skip("needs a GPU and a CUDA build")
    if item.get_closest_marker("torchscript") and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no torch.jit.script")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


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
        on_cuda("cuda-stream"),
    ]
)
def backend(request):
    """A device, with its searches forced down each of its paths in turn."""
    device, path = request.param.split("-")
    if path == "mma" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs sm_80")
    if path == "wgmma" and (
        torch.cuda.get_device_capability() != (9, 0) or "sm_90a" not in BUILD.architectures
    ):
        pytest.skip("needs a Hopper GPU")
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
    before = torch.get_num_threads()
    torch.set_num_threads(max(before, 3))
    yield
    torch.set_num_threads(before)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
