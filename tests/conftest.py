"""`pytest` runs kernels in Triton's interpreter; `pytest --gpu` runs the same cases, and the large ones, on the GPU.

`pytest --emulate gfx1151` runs the kernel tests on that GPU's machine code: see docs/emulator.md.
"""

import os
from contextlib import nullcontext

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.amd.emulator.assembly import TARGETS

settings.register_profile(
    "quick", max_examples=10, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the kernels on the GPU, and add the large cases")
    parser.addoption("--emulate", choices=TARGETS, help="run the kernels' code for this AMD GPU in the emulator")


def pytest_configure(config):
    on_gpu, arch = config.getoption("--gpu"), config.getoption("--emulate")
    if on_gpu and arch:
        raise pytest.UsageError("--gpu and --emulate exclude each other")
    config.addinivalue_line("markers", "emulated: runs with --emulate only")
    config.addinivalue_line("markers", "launches_nothing: slow, and runs no kernel, so --emulate skips it")
    config.addinivalue_line("markers", "may_spill(arch): with --emulate on this card, a register spill is no failure")
    config.addinivalue_line("markers", "sample: in the short run of --emulate that launches every kernel")
    # Triton reads this when a kernel is defined, so it is set before tritonkern is imported. To Triton "off" is 0, but
    # only "0" makes ops on CPU tensors run their references.
    os.environ["TRITON_INTERPRET"] = "0" if on_gpu else "off" if arch else "1"
    os.environ["TRITONKERN_TUNING_DIR"] = os.devnull  # so that the tests see the default tiles
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
    if on_gpu and not torch.cuda.is_available():
        raise pytest.UsageError(f"--gpu needs a GPU, and torch {torch.__version__} finds none")
    if arch:
        from tests.amd.plugin import Emulation

        config.pluginmanager.register(Emulation(arch), "emulation")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("large") and not config.getoption("--gpu"):
            item.add_marker(pytest.mark.skip(reason="runs with --gpu"))
        if item.get_closest_marker("emulated") and not config.getoption("--emulate"):
            item.add_marker(pytest.mark.skip(reason="runs with --emulate"))
        if item.get_closest_marker("launches_nothing") and config.getoption("--emulate"):
            item.add_marker(pytest.mark.skip(reason="has nothing to emulate"))


@pytest.fixture(scope="session")
def device(request):
    """Where kernels run."""
    return torch.device("cuda", 0) if request.config.getoption("--gpu") else torch.device("cpu")


@pytest.fixture
def emulator(request):
    """The emulated GPU, for a test marked `emulated`. Its `runs` are those of this test and its fixtures."""
    return request.config.pluginmanager.get_plugin("emulation").device


@pytest.fixture
def tiles_of(request):
    """`with tiles_of(arch):` gives the interpreter another device's tiles. A GPU, real or emulated, keeps its own."""
    from tritonkern.runtime.device import KNOWN_DEVICES
    from tritonkern.runtime.launch import redirecting

    def interpret(launch):
        if 0 not in launch.grid:
            launch.kernel[launch.grid](*launch.args, **launch.options)

    is_compiled = request.config.getoption("--gpu") or request.config.getoption("--emulate")
    return lambda arch: nullcontext() if is_compiled else redirecting(KNOWN_DEVICES[arch], interpret)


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
            # Of a KV pool of gigabytes on the CPU, a test uses the first pages.
            (fresh[:8] if fresh.is_cpu and fresh.numel() > 1 << 24 else fresh).fill_(torch.nan)
        return fresh

    return poison


@pytest.fixture
def host_memory(monkeypatch, tmp_path):
    """`host_memory(nbytes)` makes that much free on the CPU and the meta device, through a /proc of the test's own."""
    from tritonkern.runtime import discovery

    def set_free(nbytes):
        (tmp_path / "proc").mkdir(exist_ok=True)
        (tmp_path / "proc/meminfo").write_text(f"MemAvailable: {nbytes >> 10} kB\n")
        monkeypatch.setattr(discovery, "ROOT", tmp_path)

    return set_free
