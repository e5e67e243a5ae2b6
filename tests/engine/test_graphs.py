"""What a captured graph would do, on the CPU: it repeats its ops on the same memory, with the same scalars."""

import pytest
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.models import TOKENS, load_quickly, smallest_qwen
from tritonkern.engine.plan import PADDED_LENGTHS
from tritonkern.engine.warmup import prepare_graphs
from tritonkern.timing.tg import ScriptedDrafter, without_mtp

HOST_TRANSFERS = ("aten::_local_scalar_dense", "aten::nonzero", "aten::lift_fresh", "aten::masked_select")


class Tape(TorchDispatchMode):
    def __init__(self, function, inputs):
        super().__init__()
        self.inputs, self.calls = [each.clone() for each in inputs], []
        with self:
            self.output = function(*self.inputs)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.name() not in HOST_TRANSFERS
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.calls.append((op, args, kwargs or {}, result))
        return result

    def replay(self, inputs):
        for fixed, tensor in zip(self.inputs, inputs, strict=True):
            fixed.copy_(tensor)
        for op, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if old is not None:
                    old.copy_(new)


class Tapes:
    """Stands in for `Graphs`."""

    def __init__(self):
        self.tapes, self.captures = {}, 0

    def __call__(self, key, function, *inputs):
        key = key, *(each.shape for each in inputs)
        if key in self.tapes:
            self.tapes[key].replay(inputs)
        else:
            self.tapes[key], self.captures = Tape(function, inputs), self.captures + 1
        return self.tapes[key].output


@pytest.mark.usefixtures("references")
@pytest.mark.parametrize("batch", [1, 3])
def test_the_graphs_of_the_warm_up_serve_every_request(batch):
    model = load_quickly(smallest_qwen(), "cpu", mtp=True, context=44, batch=batch, mtp_max=2, mtp_p_min=1e-9)
    plain, prompts = (
        without_mtp(model),
        [TOKENS[first : first + length] for first, length in enumerate((1, 16, 17, 35))],
    )
    prompts = [[token % 300 for token in prompt] for prompt in prompts]
    runner, model.engine.lookahead = model.engine.runner, 1
    runner.graphs, runner.padded_lengths = Tapes(), PADDED_LENGTHS
    prepare_graphs(model.engine, lambda actions, _: actions)
    captures = runner.graphs.captures
    penalized = {"temperature": 0.7, "top_p": 0.5, "seed": 2, "frequency_penalty": 2, "logit_bias": {7: 3.0}}
    for options in ({}, {"temperature": 2.0, "seed": 1}, penalized):
        expected = [each.tokens for each in plain.generate_batch(prompts, 12, stop_tokens={3, 4, 5}, **options)]
        drafter = ScriptedDrafter(model, prompts, expected, 0.7)
        results = model.generate_batch(prompts, 12, stop_tokens={3, 4, 5}, drafter=drafter, draft_length=2, **options)
        assert [each.tokens for each in results] == expected
        assert any(each.drafts_accepted for each in results)
    model.engine.lookahead, reply = 0, plain.generate(prompts[1], 7, stop_tokens=()).tokens
    drafter = ScriptedDrafter(model, prompts[1:2], [reply], 1.0)
    model.generate(prompts[1], 7, stop_tokens=(), drafter=drafter, draft_length=2, cache_prompt=True)
    cached, afresh = (each.generate(prompts[1] + reply, 1, logprobs=0, cache_prompt=True) for each in (model, plain))
    assert cached.cached_tokens == 22 and cached.logprobs[0].logprob == pytest.approx(
        afresh.logprobs[0].logprob, abs=1e-4
    )
    assert runner.graphs.captures == captures
