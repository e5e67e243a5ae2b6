"""What a long prompt allocates, counted on the meta device with the launchers' own buffers."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tritonkern.engine import plan
from tritonkern.engine.passes import PromptChunk
from tritonkern.engine.planner import make_plan
from tritonkern.engine.runner import Runner
from tritonkern.model.loading import read_decoder
from tritonkern.runtime.device import KNOWN_DEVICES
from tritonkern.runtime.launch import recording
from tritonkern.synthetic.model import synthetic_model

META, LONGEST = torch.device("meta"), 131072


class Peak(TorchDispatchMode):
    def __init__(self, launches):
        super().__init__()
        self.launches, self.live, self.most = launches, {}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "tritonkern":
            with self:
                result = op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.Meta), *args)
            self.launches.clear()
            return result
        result = op(*args, **(kwargs or {}))
        if not op.is_view and not op._schema.is_mutable:
            for storage in (each.untyped_storage() for each in tree_leaves(result) if torch.is_tensor(each)):
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage), None)
        self.most = max(self.most, sum(self.live.values()))
        return result


@pytest.mark.parametrize(
    ("preset", "layers", "stages", "kv_cache", "free"),
    [("nemotron-super", 9, 2, "q8_0", 15), ("nemotron-super", 9, 1, None, 12), ("qwen-27b", 4, 2, "q8_0", 11)],
)
def test_the_longest_prompt_stays_within_the_planned_scratch(host_memory, preset, layers, stages, kv_cache, free):
    host_memory(free << 30)
    file = synthetic_model(preset, layers)
    made = make_plan(file, [META] * stages, LONGEST, mtp=preset == "qwen-27b", kv_cache=kv_cache)
    runner = Runner(read_decoder(file, made), made)
    size = made.micro_batch(LONGEST)
    with recording(KNOWN_DEVICES["gfx90a"]) as launches, Peak(launches) as peak:
        for start in 0, LONGEST - size:
            runner.prefill([PromptChunk([0] * size, 0, start)])
    planned = [size * stage.memory.scratch for stage in made.stages]
    assert size < plan.MICRO_BATCHES[0] and max(planned) / 4 < peak.most < max(planned)
    assert all(
        need + made.cache_bytes(stage) <= stage.spare_bytes for need, stage in zip(planned, made.stages, strict=True)
    )
