"""The order of a split model's streams, checked on the CPU by giving each stream a vector clock."""

import weakref
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.engine.test_split import CPU, loaded
from tests.models import TOKENS, replanned
from tritonkern.engine.pipeline import DeviceStream

pytestmark = pytest.mark.usefixtures("references")


class Stream:
    """`seen` counts the ops of each stream that are done before this one's next."""

    def __init__(self):
        self.seen = Counter()

    def wait_stream(self, other):
        self.seen |= other.seen


class Races(TorchDispatchMode):
    """Notes an op that is not ordered after a conflicting use of its memory.

    torch gives freed memory to the next tensor on the stream that made it, so that counts as a write by that stream.
    """

    def __init__(self):
        super().__init__()
        self.current = self.caller = Stream()
        self.uses, self.found, self.kernels = {}, [], []

    @contextmanager
    def using(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before

    def use(self, what, uses, stream, writes):
        if any(stream.seen[other] < time and (writes or wrote) for (other, wrote), time in uses.items()):
            self.found.append(what)
        uses[stream, writes] = stream.seen[stream]

    def note(self, op, tensor, writes, maker):
        if (key := id(storage := tensor.untyped_storage())) not in self.uses:
            # Fresh memory may be that of any earlier op on its stream.
            self.uses[key] = {(maker, True): maker.seen[maker] if writes else 0}
            weakref.finalize(storage, lambda: self.use("free", self.uses.pop(key), maker, True))
        self.use(op.name(), self.uses[key], self.current, writes)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.current.seen[self.current] += 1
            for value, argument in zip(args, op._schema.arguments, strict=False):
                for tensor in filter(torch.is_tensor, tree_leaves(value)):
                    self.note(op, tensor, bool(argument.alias_info and argument.alias_info.is_write), self.caller)
            for tensor in filter(torch.is_tensor, tree_leaves(result)):
                self.note(op, tensor, True, self.current)
            if op.namespace == "tritonkern":
                self.kernels.append((self.current, self.current.seen.copy()))
        return result


def watched(monkeypatch, stages):
    model, races = loaded("qwen", [CPU] * stages, context=128, batch=2), Races()
    model = replanned(model, page_size=16, pages=12, largest_micro_batch=12)
    model.engine.runner.padded_lengths = (8,)
    monkeypatch.setattr(torch.cuda, "stream", races.using)
    monkeypatch.setattr(DeviceStream, "of_caller", lambda device: DeviceStream(device, races.current))
    for stage in model.engine.runner.pipeline.stages:
        stage.queue = DeviceStream(CPU, Stream())
    return model, races


def use(model):
    chat = model.conversation()
    for text in ("One", "Two"):
        chat.send(text, 3, draft_length=2)
    model.generate(TOKENS[:4], 3, cache_prompt=True, draft_length=0)  # no later step commits its last token
    model.logits(TOKENS[:30])
    model.generate_batch([TOKENS[:3], TOKENS[3:8]], 3, share_passes=True, lookup=True, draft_length=1)


@pytest.mark.parametrize("stages", [2, 3])
def test_no_memory_is_used_or_freed_out_of_order(monkeypatch, stages):
    model, races = watched(monkeypatch, stages)
    with races:
        use(model)
    assert not races.found


def test_a_missing_wait_would_be_seen(monkeypatch):
    model, races = watched(monkeypatch, 2)
    monkeypatch.setattr(model.engine.runner.pipeline.stages[0].queue.stream, "wait_stream", lambda other: None)
    with races:
        model.logits(TOKENS[:30])
    assert races.found


def test_a_stage_starts_its_next_pass_before_the_last_stage_starts_this_one(monkeypatch):
    model, races = watched(monkeypatch, 2)
    with races:
        model.generate(TOKENS[:24], 1)
    first_of_last_stage = next(seen[stream] for stream, seen in races.kernels if stream is races.caller)
    *_, end_of_second_pass = (seen for stream, seen in races.kernels if stream is not races.caller)
    assert end_of_second_pass[races.caller] < first_of_last_stage
