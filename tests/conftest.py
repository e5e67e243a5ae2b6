"""`pytest` runs kernels in Triton's interpreter; `pytest --gpu` runs the same cases, and the large ones, on the GPU."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", max_examples=10, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the kernels on the GPU, and add the large cases")


def pytest_configure(config):
    on_gpu = config.getoption("--gpu")
    # Triton reads this when a kernel is defined, so it is set before tritonkern is imported.
    os.environ["TRITON_INTERPRET"] = "0" if on_gpu else "1"
    os.environ["TRITONKERN_TUNING_DIR"] = os.devnull  # so that the tests see the default tiles
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
    if on_gpu and not torch.cuda.is_available():
        raise pytest.UsageError(f"--gpu needs a GPU, and torch {torch.__version__} finds none")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("large") and not config.getoption("--gpu"):
            item.add_marker(pytest.mark.skip(reason="runs with --gpu"))


@pytest.fixture(scope="session")
def device(request):
    """Where kernels run."""
    return torch.device("cuda", 0) if request.config.getoption("--gpu") else torch.device("cpu")


@pytest.fixture
def references(monkeypatch):
    """Ops on CPU tensors run their references, as they do for a user with no GPU."""
    monkeypatch.setenv("TRITON_INTERPRET", "0")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def poisoned(monkeypatch):
    """Fresh float buffers start as NaN, so an element that no kernel writes is seen."""
    monkeypatch.setattr(torch, "empty", _poisoning(torch.empty))
    monkeypatch.setattr(torch, "empty_like", _poisoning(torch.empty_like))
    monkeypatch.setattr(torch.Tensor, "new_empty", _poisoning(torch.Tensor.new_empty))


def _poisoning(allocate):
    def poison(*args, **kwargs):
        fresh = allocate(*args, **kwargs)
        if type(fresh) is torch.Tensor and fresh.is_floating_point() and not fresh.requires_grad:
            fresh.fill_(torch.nan)
        return fresh

    return poison
