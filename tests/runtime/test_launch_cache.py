"""A cached launch against Triton's own launch: the launcher must get the same code and the same arguments."""

import itertools

import pytest
import torch
import triton
import triton.language as tl
from triton.knobs import HookChain
from triton.runtime import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.runtime.fake_gpu import FakeGpu
from tests.runtime.op_cases import CASES
from tritonkern.runtime.device import KNOWN_DEVICES
from tritonkern.runtime.internals import USES_TRITON_INTERNALS, run_kernel
from tritonkern.runtime.launch import recording

pytestmark = pytest.mark.skipif(not USES_TRITON_INTERNALS, reason="an untested Triton launches every kernel itself")

ARCHES = ["sm_90", "gfx90a"]


@pytest.fixture(params=ARCHES)
def gpu(request, monkeypatch):
    return FakeGpu(KNOWN_DEVICES[request.param], monkeypatch)


def example(first, second: int, third, SIZE: tl.constexpr, MODE: tl.constexpr = "plain"):
    pass


class Counted(JITFunction):
    runs = 0

    def run(self, *args, **options):
        self.runs += 1
        return super().run(*args, **options)


def check(gpu, kernel, grid, *args, **options):
    run_kernel(kernel, gpu.props, grid, args, options)
    JITFunction.run(kernel, *args, grid=grid, warmup=False, **options)
    (*ours, our_args), (*theirs, their_args) = gpu.started[-2:]
    assert ours == theirs
    assert list(map(id, our_args)) == list(map(id, their_args))


def arguments():
    """Values on both sides of each line that Triton draws."""
    dtypes = torch.float16, torch.bfloat16, torch.float32, torch.int32, torch.uint8
    tensors = [torch.zeros(64, dtype=dtype)[offset:] for dtype in dtypes for offset in (0, 1, 2, 4, 8, 16)]
    for size in (1 << 31) - 1, 1 << 31:
        tensors.append(torch.empty(size, dtype=torch.uint8, device="meta")[:16])
    edges = [sign * (1 << bits) + step for sign in (1, -1) for bits in (4, 31, 32) for step in (-16, -1, 0, 1)]
    numbers = [*edges, 1, 8, 1 << 63, True, False, 0.0, 1.0, None]
    blocks = [TensorDescriptor.from_tensor(torch.zeros(64, 64), [rows, 16]) for rows in (16, 32)]
    nested = [(), (1,), (2,), ((2,),), (None, 16), (16, None), *((each, 3) for each in tensors[:2] + tensors[-2:])]
    return [*tensors, *numbers, *blocks, *nested, tl.constexpr(1), tl.constexpr(4)]


@pytest.mark.parametrize("unspecialised", [[], ["first", "second"]])
def test_no_two_variants_share_a_key(gpu, unspecialised):
    kernel = Counted(example, do_not_specialize=unspecialised)
    cases = [(each, 5, None) for each in arguments()] + [(None, each, 0.5) for each in (0, 1, 2, 16, 1 << 31)]
    for args in cases:
        check(gpu, kernel, (3,), *args, SIZE=4)
    first_runs = kernel.runs
    for args in cases:
        check(gpu, kernel, (5, 2), *args, SIZE=4)
    assert kernel.runs == first_runs < len(cases)


def test_constants_options_devices_and_streams(gpu):
    kernel, x = Counted(example), torch.zeros(4)
    choices = [{"SIZE": 4}, {"SIZE": 8}, {"SIZE": 4, "MODE": 8}, {"MODE": 4, "SIZE": 8}, {"SIZE": 4, "num_warps": 8}]
    for gpu.stream, gpu.device, options in itertools.product((7, 8), (0, 1), choices):
        check(gpu, kernel, (1, 2, 3), x, 2, None, **options)
    assert kernel.runs == 2 * len(choices)


def test_a_constant_by_position_or_a_tensor_by_name_is_left_to_triton(gpu):
    kernel, x = Counted(example), torch.zeros(4)
    for size in 2, 3, 2:
        check(gpu, kernel, (1,), x, 2, None, size)
        check(gpu, kernel, (1,), x, 2, third=x, SIZE=2)
    assert kernel.runs == 6


def test_hooks_and_debug_mode_still_apply(gpu, monkeypatch):
    kernel, seen, chain = JITFunction(example), [], HookChain()
    chain.add(seen.append)
    run_kernel(kernel, gpu.props, (1,), (None, 2, None), {"SIZE": 4})
    for hook in chain, seen.append, None:
        monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", hook)
        run_kernel(kernel, gpu.props, (1,), (None, 2, None), {"SIZE": 4})
    assert len(seen) == 2
    monkeypatch.setattr(triton.knobs.runtime, "debug", True)
    check(gpu, kernel, (1,), None, 2, None, SIZE=4)


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("name", CASES)
def test_every_op_launches_its_kernels_directly_the_second_time(monkeypatch, device, name, arch):
    function, keywords = CASES[name](device)
    with recording(KNOWN_DEVICES[arch]) as launches:
        function(**keywords)
    gpu = FakeGpu(KNOWN_DEVICES[arch], monkeypatch)
    assert launches
    for each in launches:
        stock = each.kernel
        unspecialised = stock.do_not_specialize if device.type == "cuda" else stock.kwargs["do_not_specialize"]
        kernel = Counted(stock.fn, do_not_specialize=unspecialised)
        kernel.hash = stock.__name__  # Triton cannot hash the interpreted functions that it may call
        for _ in range(2):
            check(gpu, kernel, each.grid, *each.args, **each.options)
        assert kernel.runs <= 1
