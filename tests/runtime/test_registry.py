"""Every registered op, as PyTorch sees it: its schema and fake, the compiler, graphs, streams and devices."""

import pkgutil
from importlib import import_module

import pytest
import torch
from torch.utils._pytree import tree_leaves

import tritonkern
from tests.calls import Calls
from tests.runtime.op_cases import CASES
from tritonkern.runtime.capture import capturing
from tritonkern.runtime.internals import USES_TORCH_INTERNALS

each_op = pytest.mark.parametrize("name", CASES)


@pytest.fixture(autouse=True)
def poisoned():
    """The compiler cannot trace the allocators that this fixture installs elsewhere."""


def build(name, device):
    torch.manual_seed(0)
    return CASES[name](device)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def check_against_a_plain_call(name, device, result, keywords):
    """The same bits, in the results and in the arguments that the op changes."""
    function, fresh = build(name, device)
    expected = function(**fresh)
    torch.testing.assert_close(tensors((result, keywords)), tensors((expected, fresh)), rtol=0, atol=0)


def blank(keywords):
    """Zero the tensors, and return a function that fills them again."""
    dense = [each for each in tensors(keywords) if 0 not in each.stride()]
    values = [each.clone() for each in dense]
    for each in dense:
        each.zero_()
    return lambda: [each.copy_(value) for each, value in zip(dense, values, strict=True)]


def test_every_op_has_a_case():
    for module in pkgutil.walk_packages(tritonkern.__path__, "tritonkern."):
        if not module.name.endswith("__main__"):
            import_module(module.name)
    names = [name.partition("::") for name in torch._C._dispatch_get_all_op_names()]
    assert {name for namespace, _, name in names if namespace == "tritonkern"} == set(CASES)


def opcheck(name, device, **options):
    function, keywords = build(name, device)
    with Calls() as calls:
        function(**keywords)
    op = getattr(torch.ops.tritonkern, name).default
    torch.library.opcheck(op, next(args for func, args in calls.seen if func is op), **options)


@each_op
def test_opcheck(references, device, name):
    opcheck(name, device)


@each_op
def test_the_kernel_keeps_to_its_schema_and_fake(device, name):
    opcheck(name, device, test_utils=("test_schema", "test_faketensor"))


@each_op
def test_compiles_whole(device, name):
    torch.compiler.reset()
    function, keywords = build(name, device)
    backend = "aot_eager" if device.type == "cpu" else "inductor"
    result = torch.compile(lambda: function(**keywords), fullgraph=True, backend=backend)()
    check_against_a_plain_call(name, device, result, keywords)


@pytest.mark.large
@each_op
def test_runs_in_a_captured_graph(device, name):
    function, keywords = build(name, device)
    function(**keywords)
    _, keywords = build(name, device)
    fill = blank(keywords)
    with capturing() as graph:
        result = function(**keywords)
    for _ in range(2):
        fill()
        graph.replay()
    check_against_a_plain_call(name, device, result, keywords)


@pytest.mark.large
@each_op
def test_follows_the_current_stream(device, name):
    """The arguments arrive late on a side stream, so a kernel on any other stream reads zeros."""
    function, keywords = build(name, device)
    function(**keywords)
    _, keywords = build(name, device)
    fill = blank(keywords)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        fill()
        result = function(**keywords)
    torch.cuda.synchronize()
    check_against_a_plain_call(name, device, result, keywords)


@pytest.mark.large
@each_op
def test_follows_its_tensors_device(device, name):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    other = torch.device("cuda", 1)
    function, keywords = build(name, other)
    result = function(**keywords)
    assert torch.cuda.current_device() == device.index
    with torch.cuda.device(other):
        check_against_a_plain_call(name, other, result, keywords)


class Dispatches:
    """Counts the calls that reach PyTorch's dispatcher, without being a mode that would send them there."""

    def __init__(self, monkeypatch, name):
        op, self.count = getattr(torch.ops.tritonkern, name).default, 0
        self.dispatch = op._op
        monkeypatch.setattr(op, "_op", self)

    def __call__(self, *args, **keywords):
        self.count += 1
        return self.dispatch(*args, **keywords)


@pytest.mark.skipif(not USES_TORCH_INTERNALS, reason="an untested torch dispatches every call")
@pytest.mark.parametrize(
    "name", [name for name in CASES if name not in ("commit_tokens", "process_logits")]
)  # keywords
def test_a_plain_call_goes_around_the_dispatcher(monkeypatch, device, name):
    function, keywords = build(name, device)
    with Calls():
        result = function(**keywords)
    dispatches = Dispatches(monkeypatch, name)
    check_against_a_plain_call(name, device, result, keywords)
    assert dispatches.count == 0


class Subclass(torch.Tensor):
    pass


def test_what_needs_the_dispatcher_gets_it(references, monkeypatch, device):
    scan, keywords = build("ssd_scan", device)
    expected, dispatches = scan(**keywords)[0], Dispatches(monkeypatch, "ssd_scan")

    def check(**changes):
        dispatches.count = 0
        assert torch.equal(scan(**keywords | changes)[0], expected) and dispatches.count

    check(A=keywords["A"].as_subclass(Subclass))
    check(dt_limit=(0, 1 << 40))
    for context in torch.device(device), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        with context:
            check()


def test_vmap(device):
    matmul, keywords = build("matmul", device)
    rows = torch.vmap(lambda row: matmul(row, keywords["w"]))(keywords["x"])
    assert torch.equal(rows, matmul(**keywords))
