import contextlib

import pytest
import torch

from support.cpu_kernels import cpu_kernels


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, instead of skipping, without a GPU")


def pytest_configure(config):
    # Workers that each spin on every core take ten times as long over large tensors.
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        if item.config.getoption("--require-gpu"):
            pytest.fail("--require-gpu was given, but torch sees no GPU", pytrace=False)
        pytest.skip("needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The CPU runs torch or the reference, and the GPU the kernels."""
    return request.param


@pytest.fixture(params=["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request):
    """Meta tensors take the kernels' route through autograd and the tracers, and need no GPU."""
    return request.param


@pytest.fixture(params=["cpu_kernels", pytest.param("cuda", marks=pytest.mark.gpu)])
def computing_device(request):
    """Both take the kernels' route, and compute values."""
    with contextlib.nullcontext() if request.param == "cuda" else cpu_kernels():
        yield request.param.removesuffix("_kernels")


@pytest.fixture
def path(request, exact_and_repeatable):
    """For `paths.over`."""
    with request.param.planned():
        yield request.param


@pytest.fixture(autouse=True)
def exact_and_repeatable(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(autouse=True)
def memory_for_other_workers():
    yield
    if torch.cuda.memory_reserved() > 1 << 30:
        torch.cuda.empty_cache()


@pytest.fixture
def tf32(exact_and_repeatable, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)


@pytest.fixture
def matmul_flag_restored():
    """monkeypatch cannot undo this flag: it tries to delete it."""
    allowed = torch.backends.cuda.matmul.allow_tf32
    yield
    torch.backends.cuda.matmul.allow_tf32 = allowed


@pytest.fixture
def process_group(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    yield
    torch.distributed.destroy_process_group()
