"""Models with a q8_0 KV cache."""

import pytest
import torch

from tests.faults import wrapping_op
from tests.models import MODELS, TOKENS, load_quickly, replanned, resized, smallest_qwen
from tritonkern.engine.planner import make_plan
from tritonkern.model.loading import plan_load
from tritonkern.ref.accuracy import TOLERANCES, relative_error
from tritonkern.synthetic.model import synthetic_model
from tritonkern.timing.block_check import CheckError, check_blocks
from tritonkern.timing.teacher_forcing import TeacherForcing
from tritonkern.timing.tg import ScriptedDrafter, without_mtp


def test_the_kernels_stay_close_to_a_float32_cache(device, monkeypatch):
    file, tokens = (
        smallest_qwen(experts=0, top_k=0, shared_ffn=0, architecture="qwen35"),
        [t % 300 for t in TOKENS[:20]],
    )
    model = load_quickly(file, device, mtp=False, context=32, kv_cache="q8_0")
    forcing = TeacherForcing(model.engine)
    logits = torch.stack([forcing.prefill(tokens[:18]), *(forcing.decode([[token]])[0, 0] for token in tokens[18:])])
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    assert relative_error(logits, load_quickly(file, "cpu").logits(tokens)[17:]) < TOLERANCES["block"][torch.bfloat16]
    assert model.engine.runner.cache.states[2].pages.keys.dtype == torch.int8


@pytest.mark.usefixtures("references")
def test_drafts_and_a_cached_prefix_change_no_token(device):
    file = resized("qwen-tiny", pattern="D*", ffn=256, keys={"full_attention_interval": 2})
    model = replanned(load_quickly(file, device, mtp=True, context=40, kv_cache="q8_0"), page_size=16, pages=6)
    expected = without_mtp(model).generate(TOKENS[:5], 20, stop_tokens=()).tokens
    for cached in 0, 5:
        drafter = ScriptedDrafter(model, [TOKENS[:5]], [expected], 0.7)
        result = model.generate(TOKENS[:5], 20, stop_tokens=(), drafter=drafter, draft_length=3, cache_prompt=True)
        assert (result.tokens, result.cached_tokens) == (expected, cached) and result.drafts_accepted


def test_the_plan_counts_34_bytes_for_32_values(host_memory):
    host_memory(64 << 30)
    (stage,) = make_plan(synthetic_model("nemotron-super", 26), torch.device("meta"), kv_cache="q8_0").stages
    assert stage.memory.cache == 3 * 2 * 2 * 128 * 34 // 32
    with pytest.raises(ValueError, match="kv_cache is 'q4_0'"):
        plan_load(synthetic_model("llama-tiny"), "cpu", kv_cache="q4_0")


@pytest.mark.usefixtures("references")
def test_the_block_check_sees_a_wrong_cache(device):
    decoder = load_quickly(MODELS["llama-tiny"](), device, kv_cache="q8_0").engine.decoder
    assert check_blocks(decoder, [320])[0].kind == "Attention"
    wrong_values = wrapping_op("rope_and_store", lambda call, args: call(args | {"v": 1.1 * args["v"]}))
    with wrong_values, pytest.raises(CheckError, match="q8_0 cache does not hold"):
        check_blocks(decoder, [320])
