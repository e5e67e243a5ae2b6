"""`load`'s checks of a card, with planted faults. The kernels' check needs compiled code: --gpu or --emulate."""

import logging
from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.faults import run_launch
from tests.model.test_generation import spoiled
from tests.models import smallest_nemotron, smallest_qwen
from tritonkern.engine.selftest.kernels import check_kernels
from tritonkern.engine.selftest.ops import Comparison
from tritonkern.engine.warmup import model_launches
from tritonkern.model.loading import load, plan_load, read_decoder
from tritonkern.runtime.errors import DeviceError
from tritonkern.runtime.intercepting import intercepting
from tritonkern.runtime.launch import props_at, redirecting

PROMPT = [1, 2, 3, 4, 5]


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("TRITONKERN_NO_WARMUP", raising=False)
    return tmp_path / "tritonkern"


def first_calls(model):
    """The first call of each op in a prompt and a step with drafts."""
    calls = {}

    def note(op, args):
        calls.setdefault(op.name, (op, args))
        return op.launcher(*args.values())

    with intercepting(note):
        model.generate(PROMPT, 2, draft_length=int(model.mtp), stop_tokens=(), presence_penalty=1)
    return calls.values()


def off_by_a_tenth(op):
    def launcher(*args):
        result, given = op.launcher(*args), dict(zip(op.parameters, args, strict=True))
        written = given[op.mutates[0]] if result is None else result if torch.is_tensor(result) else result[0]
        written.copy_(written * 1.1 if written.is_floating_point() else written // 2 + 9)
        return result

    return op._replace(launcher=launcher)


@pytest.mark.parametrize(
    ("file", "options"), [(smallest_qwen, {"kv_cache": "q8_0", "mtp": True}), (smallest_nemotron, {})]
)
def test_every_op_passes_until_it_is_wrong(device, monkeypatch, file, options):
    monkeypatch.setenv("TRITONKERN_NO_WARMUP", "1")
    monkeypatch.setenv("TRITONKERN_NO_GRAPHS", "1")
    calls = first_calls(load(file(), device, mtp_max=1, context=48, **options))
    assert len(calls) >= 15
    for op, args in calls:
        assert Comparison(op, args).failure() is None, op.name
        assert Comparison(off_by_a_tenth(op), args).failure(), op.name


@pytest.fixture
def launching(request, device):
    """`with launching(fault) as names:` calls `fault(launch)` after each launch, and notes the kernel's name."""
    emulated = request.config.getoption("--emulate")
    if not emulated and device.type != "cuda":
        pytest.skip("runs with --gpu or --emulate")

    @contextmanager
    def watching(fault=lambda launch: None):
        def run(launch):
            if emulated:
                request.getfixturevalue("emulator").run(launch)
            else:
                run_launch(launch)
            names.append(launch.kernel.__name__)
            fault(launch)

        names = []
        with redirecting(props_at(device), run, device.type):
            yield names

    return watching


def self_test(file, device):
    file, plan = plan_load(file, device, mtp=False, context=16)
    decoder, props = read_decoder(file, plan), props_at(device)
    return lambda: check_kernels(decoder, plan, {props: model_launches(plan, props)})


def wrong_step(launch):
    if launch.kernel.__name__ == "delta_step_kernel":
        launch.args[launch.kernel.arg_names.index("o")][..., 3] = 0.5


def test_a_wrong_kernel_is_named_and_a_pass_is_remembered(device, launching, cache):
    check = self_test(smallest_qwen(experts=0, top_k=0, shared_ffn=0), device)
    with launching(wrong_step), pytest.raises(DeviceError, match=r"delta_step\(.*delta_step_kernel.*Try another"):
        check()
    with launching() as names:
        check()
    assert "delta_step_kernel" in names
    assert "delta_scan_kernel" not in names
    with launching() as names:
        check()
    assert not names
    (path,) = cache.glob("self-test-*.json")
    path.write_text("{")
    with launching(wrong_step), pytest.raises(DeviceError):
        check()


def test_broken_weights_are_not_blamed_on_the_card(device, launching):
    check = self_test(spoiled(smallest_qwen(experts=0, top_k=0, shared_ffn=0), "blk.0.ssm_conv1d.weight"), device)
    check()
    with launching() as names:
        check()
    assert set(names) == {"conv_kernel", "conv_step_kernel"}


@pytest.mark.large
def test_no_model_is_returned_from_a_card_with_a_wrong_kernel(device, launching):
    with launching(wrong_step), pytest.raises(DeviceError, match="delta_step_kernel"):
        load(smallest_qwen(), device, context=32)


@pytest.mark.large
@pytest.mark.parametrize("sound_replays", [0, 3], ids=["every graph", "the model's graphs"])
def test_a_wrong_replay_turns_graphs_off(device, monkeypatch, caplog, sound_replays):
    with caplog.at_level(logging.WARNING, "tritonkern"):
        expected = load(smallest_qwen(), device, context=32).generate(PROMPT, 8).tokens
        assert not caplog.records
        replay, replays = torch.cuda.CUDAGraph.replay, iter(range(1 << 30))
        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: next(replays) < sound_replays and replay(self))
        assert load(smallest_qwen(), device, context=32).generate(PROMPT, 8).tokens == expected
    assert [record.message.split(",")[0] for record in caplog.records] == ["Running without graphs"]


class CorruptCopies(TorchDispatchMode):
    """Flips a bit in each large copy to a GPU from `source`."""

    def __init__(self, source):
        super().__init__()
        self.source = source

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op is torch.ops.aten.copy_.default and args[0].is_cuda and args[1].device.type == self.source:
            if args[0].dtype == torch.int32 and args[0].dim() == 1 and len(args[0]) > 1 << 20:
                result[12345] ^= 4
        return result


@pytest.mark.large
def test_a_wrong_copy_goes_through_the_host_or_is_refused(device, monkeypatch, caplog):
    monkeypatch.setenv("TRITONKERN_NO_WARMUP", "1")
    expected = load(smallest_qwen(), device, context=32).generate(PROMPT, 8).tokens
    with caplog.at_level(logging.WARNING, "tritonkern"), CorruptCopies("cuda"):
        model = load(smallest_qwen(), [device, device], context=32)
    assert "through the host" in caplog.text
    assert model.engine.plan.through_host
    assert model.generate(PROMPT, 8).tokens == expected
    with CorruptCopies("cpu"), pytest.raises(DeviceError, match="test pattern that was copied to cuda:0"):
        load(smallest_qwen(), device, context=32)
