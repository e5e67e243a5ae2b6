"""Models with a q8_0 KV cache."""

from dataclasses import replace

import pytest
import torch

from tests.faults import wrapping_op
from tests.models import MODELS, TOKENS, load_quickly, resized, smallest_qwen
from tritonkern.engine.planner import make_plan
from tritonkern.engine.runner import Runner
from tritonkern.model.loading import plan_load
from tritonkern.model.model import Model
from tritonkern.ref.accuracy import TOLERANCES, relative_error
from tritonkern.synthetic.model import synthetic_model
from tritonkern.timing.block_check import CheckError, check_blocks
from tritonkern.timing.tg import ScriptedDrafter, without_mtp


def test_the_kernels_stay_close_to_a_float32_cache(device, monkeypatch):
    file, tokens = (
        smallest_qwen(experts=0, top_k=0, shared_ffn=0, architecture="qwen35"),
        torch.tensor(TOKENS[:20]) % 300,
    )
    model = load_quickly(file, device, mtp=False, context=32, kv_cache="q8_0")
    logits = torch.cat([model.logits(tokens[:17]), model.runner.decode(tokens[None, 17:].to(device))[0]])
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    assert relative_error(logits, load_quickly(file, "cpu").logits(tokens)) < TOLERANCES["block"][torch.bfloat16]
    assert model.runner.cache.states[2].keys.dtype == torch.int8


@pytest.mark.usefixtures("references")
def test_drafts_and_growth_change_no_token(device):
    file = resized("qwen-tiny", pattern="D*", ffn=256, keys={"full_attention_interval": 2})
    model = load_quickly(file, device, mtp=True, context=40, kv_cache="q8_0")
    expected = without_mtp(model).generate(TOKENS[:5], 20, stop_tokens=()).tokens
    small = Model(model.name, Runner(model.runner.decoder, replace(model.runner.plan, first_capacity=6)), None)
    drafter = ScriptedDrafter(small, [TOKENS[:5]], [expected], 0.7)
    result = small.generate(TOKENS[:5], 20, stop_tokens=(), drafter=drafter, draft_length=3)
    assert result.tokens == expected and result.drafts_accepted
    assert small.runner.cache.states[-3].scales.shape[2] > 24


def test_the_plan_counts_34_bytes_for_32_values(host_memory):
    host_memory(64 << 30)
    (stage,) = make_plan(synthetic_model("nemotron-super", 26), torch.device("meta"), kv_cache="q8_0").stages
    assert stage.memory.cache == 3 * 2 * 2 * 128 * 34 // 32
    with pytest.raises(ValueError, match="kv_cache is 'q4_0'"):
        plan_load(synthetic_model("llama-tiny"), "cpu", kv_cache="q4_0")


@pytest.mark.usefixtures("references")
def test_the_block_check_sees_a_wrong_cache(device):
    decoder = load_quickly(MODELS["llama-tiny"](), device, kv_cache="q8_0").runner.decoder
    assert check_blocks(decoder, [320])[0].kind == "Attention"
    wrong_values = wrapping_op("rope_and_store", lambda call, args: call(args | {"v": 1.1 * args["v"]}))
    with wrong_values, pytest.raises(CheckError, match="q8_0 cache does not hold"):
        check_blocks(decoder, [320])
