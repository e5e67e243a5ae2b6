"""Drafts must never change a reply. The heads are random, so known replies are put in as drafts."""

import pytest
import torch

from tests.models import TOKENS, edited, floats, load_quickly, replanned, resized, smallest_qwen
from tritonkern.cache.states import CacheShape, RecurrentState
from tritonkern.engine import plan
from tritonkern.engine.decode_step import Drafter
from tritonkern.engine.planner import make_plan
from tritonkern.model.loading import plan_load
from tritonkern.ref.accuracy import TOLERANCES
from tritonkern.runtime.errors import ModelFileError, TooLargeError, UnsupportedError
from tritonkern.synthetic.model import synthetic_model, write_gguf
from tritonkern.timing.tg import ScriptedDrafter, without_mtp

PROMPTS = [TOKENS[:5], TOKENS[5:22], TOKENS[22:23], TOKENS[23:30], TOKENS[30:33]]
PROMPT = PROMPTS[0]
FILES = {
    "qwen": lambda: resized("qwen-tiny", pattern="D*", ffn=256, keys={"full_attention_interval": 2}),
    "nemotron": lambda: resized("nemotron-tiny", pattern="ME*", mtp=True),
}


def load_ahead(file, device, **options):
    """The host runs a step ahead on the CPU too."""
    model = load_quickly(file, device, **{"mtp": True, "context": 48, **options})
    model.engine.lookahead = 1
    return model


@pytest.fixture
def model(device, references):
    return load_ahead(FILES["qwen"](), device, batch=3)


def plain_replies(model, prompts, count, **options):
    plain = without_mtp(model)
    return [plain.generate(prompt, count, stop_tokens=(), **options).tokens for prompt in prompts]


def drafted(model, prompt, reply, acceptance, count=None, **options):
    drafter = ScriptedDrafter(model, [prompt], [reply], acceptance)
    return model.generate(prompt, count or len(reply), **{"stop_tokens": (), "drafter": drafter, **options})


@pytest.mark.usefixtures("references")
@pytest.mark.parametrize("name", FILES)
def test_every_draft_length_and_batch_gives_the_plain_reply(device, name):
    """There are more prompts than slots, and replies end at different times."""
    model = load_ahead(FILES[name](), device, batch=3, mtp_max=15)
    expected = plain_replies(model, PROMPTS, 12)
    for length in (1, 3, 15, None):
        drafter, seen = ScriptedDrafter(model, PROMPTS, expected, 0.7), [[] for _ in PROMPTS]
        results = model.generate_batch(
            PROMPTS, 12, stop_tokens=(), draft_length=length, drafter=drafter,
            on_token=lambda index, token, _, seen=seen: seen[index].append(token),
        )  # fmt: skip
        assert [result.tokens for result in results] == seen == expected
        assert 0 < sum(each.drafts_accepted for each in results) < sum(each.drafts_made for each in results)
    assert model.generate(PROMPT, 12, stop_tokens=(), draft_length=2).tokens == expected[0]


def test_through_the_kernels(device, monkeypatch):
    """One step that keeps one of two drafts, and one that keeps none."""
    file, prompt = smallest_qwen(experts=0, top_k=0, shared_ffn=0, architecture="qwen35"), [7, 200, 31]
    model = load_quickly(file, device, mtp=True, context=16)
    model.engine.runner.padded_lengths = plan.PADDED_LENGTHS
    with monkeypatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "0")
        expected = load_quickly(file, "cpu").generate(prompt, 4, stop_tokens=()).tokens
    result = drafted(model, prompt, [*expected[:2], 0, 0], 1.0, draft_length=2)
    assert (result.tokens, result.drafts_accepted) == (expected, 1)


@pytest.mark.parametrize("filters", [{}, {"top_k": 30, "top_p": 0.9}])
def test_a_seed_gives_the_same_sample_with_drafts(model, filters):
    options = {"temperature": 1.0, "seed": 5, **filters}
    (expected,) = plain_replies(model, [PROMPT], 10, **options)
    assert drafted(model, PROMPT, expected, 0.7, draft_length=3, **options).tokens == expected
    first, second = model.generate_batch([PROMPT] * 2, 10, stop_tokens=(), **options)
    assert first.tokens == expected != second.tokens


def test_drafts_share_the_samples_noise(model):
    """So hot that head and trunk are both uniform. Drafts that were drawn apart would never be right."""
    result = model.generate(PROMPT, 9, 1e6, stop_tokens=(), seed=1, draft_length=3)
    assert (result.drafts_made, result.drafts_accepted) == (6, 6)


def test_a_stop_token_or_a_limit_inside_an_accepted_run(model):
    options = {"temperature": 1.0, "seed": 0, "draft_length": 7}
    (reply,) = plain_replies(model, [PROMPT], 12, **{**options, "draft_length": 0})
    stopped = drafted(model, PROMPT, reply, 1.0, stop_tokens={reply[4], 10**6}, **options)
    assert (stopped.tokens, stopped.finish_reason) == (reply[:4], "stop")
    limited = drafted(model, PROMPT, reply, 1.0, 6, **options)
    assert (limited.tokens, limited.finish_reason, limited.drafts_made, limited.drafts_accepted) == (
        reply[:6],
        "length",
        7,
        5,
    )


def test_drafts_past_the_cache_and_the_context(model):
    (reply,) = plain_replies(model, [TOKENS[:30]], 99)
    small = replanned(model, page_size=16, pages=3)
    result = drafted(small, TOKENS[:30], reply, 0.9, 99, draft_length=7)
    assert (result.tokens, len(reply), result.finish_reason) == (reply, 19, "context")


@pytest.mark.usefixtures("references")
@pytest.mark.parametrize("lookahead", [0, 1])
@pytest.mark.parametrize("name", FILES)
def test_a_reply_that_ends_in_accepted_drafts_leaves_the_state_of_its_tokens(device, name, lookahead):
    """The next prompt continues from it, and so do the head's drafts."""
    model = load_ahead(FILES[name](), device)
    model.engine.lookahead, (reply,) = lookahead, plain_replies(model, [PROMPT], 5, temperature=1.0, seed=0)
    options = {"temperature": 1.0, "seed": 0, "stop_tokens": reply[4:]}
    assert drafted(model, PROMPT, reply, 1.0, 20, draft_length=7, cache_prompt=True, **options).drafts_accepted == 4
    following, seen = [*PROMPT, *reply, 1, 2], []
    for cache_prompt in True, False:
        result = model.generate(following, 2, stop_tokens=(), draft_length=1, logprobs=20, cache_prompt=cache_prompt)
        assert result.cached_tokens == (len(PROMPT) + 4) * cache_prompt
        seen.append(torch.tensor([value for _, value in result.logprobs[0].top]))
    assert (seen[0] - seen[1]).abs().max() < 5 * TOLERANCES["block"][model.engine.decoder.dtype]


@pytest.mark.parametrize("with_head", [False, True])
def test_lookup_drafts_change_no_token(model, with_head):
    """A bias towards three tokens makes the reply repeat itself, and the penalty makes it change."""
    model = model if with_head else replanned(without_mtp(model), drafting=plan.Drafting("none", drafts=7))
    options = {"logit_bias": {1: 30, 2: 30, 3: 30}, "frequency_penalty": 0.2, "stop_tokens": ()}
    expected = [each.tokens for each in without_mtp(model).generate_batch(PROMPTS[:3], 24, **options)]
    for length in None, 3:
        results = model.generate_batch(PROMPTS[:3], 24, lookup=True, draft_length=length, **options)
        assert [each.tokens for each in results] == expected
    assert all(0 < each.drafts_accepted < each.drafts_made for each in results)
    with pytest.raises(ValueError, match="lookup is on, but the model makes no drafts: MTP was turned off"):
        without_mtp(model).generate(PROMPT, lookup=True)


@pytest.mark.usefixtures("references")
def test_an_unlikely_token_ends_a_draft(device):
    for p_min, made in [(1e-4, True), (0.5, False)]:
        result = load_ahead(FILES["qwen"](), device, mtp_p_min=p_min).generate(PROMPT, 4, draft_length=2)
        assert (len(result.tokens), result.drafts_made > 0) == (4, made)


def test_a_failed_request_leaves_nothing_behind(model):
    class Failing(Drafter):
        def draft(self, steps, batch, length):
            raise KeyboardInterrupt

    expected = plain_replies(model, [PROMPT], 6)
    with pytest.raises(KeyboardInterrupt):
        model.generate_batch(PROMPTS, 6, draft_length=2, drafter=Failing())
    with pytest.raises(ValueError, match="draft_length is 8, but mtp_max is 7"):
        model.generate(PROMPT, draft_length=8)
    assert [model.generate(PROMPT, 6, stop_tokens=()).tokens] == expected
    assert model.generate_batch([]) == []


@pytest.mark.parametrize("preset", ["qwen-27b", "nemotron-super"])
def test_rollback_of_three_drafts_takes_a_quarter_of_a_state(host_memory, preset):
    host_memory(64 << 30)
    cache = make_plan(synthetic_model(preset, 4), torch.device("meta")).meta_model.new_cache(CacheShape(1, 1, 0, 3))
    pools = [pool for state in cache.states if isinstance(state, RecurrentState) for pool in (state.window, state.scan)]
    assert 0 < 4 * sum(pool.record.nbytes for pool in pools) <= sum(pool.states.nbytes for pool in pools)


def drafting(file, device="meta", **options):
    return make_plan(file, torch.device(device), **{"mtp": None, **options}).drafting


def test_when_the_head_is_used(monkeypatch):
    file = synthetic_model("qwen-tiny")
    monkeypatch.delenv("TRITONKERN_NO_MTP", raising=False)
    assert (drafting(file).drafts, drafting(file, "cpu", mtp=True, mtp_max=3).drafts) == (7, 3)
    assert drafting(file, "cpu") == plan.Drafting("on the CPU, MTP is off unless it is asked for", drafts=7)
    assert drafting(file, mtp=False) == plan.Drafting("MTP was turned off")
    assert drafting(synthetic_model("qwen-tiny", mtp=False)) == plan.Drafting(
        "the file has no MTP head", drafts=7, lookup=True
    )
    monkeypatch.setenv("TRITONKERN_NO_MTP", "1")
    assert drafting(file) == plan.Drafting("TRITONKERN_NO_MTP is set")
    assert drafting(file, mtp=True).file is file


def test_a_head_that_does_not_fit_is_left_out(host_memory):
    file = synthetic_model("qwen-27b")
    host_memory(64 << 30)
    made = make_plan(synthetic_model("qwen-27b", mtp=False), torch.device("meta"), 4096, mtp=None)
    host_memory(made.stages[0].least_bytes(4096) + (1 << 20))
    assert "with its MTP head needs" in drafting(file, context=4096).note
    with pytest.raises(TooLargeError, match="with its MTP head"):
        drafting(file, context=4096, mtp=True)


@pytest.mark.usefixtures("references")
@pytest.mark.parametrize(
    ("missing", "extra", "error", "message"),
    [
        ("blk.4.", None, ModelFileError, "declares an MTP head, but its tensors are missing"),
        ("blk.4.ffn_down", None, ModelFileError, "no tensor blk.4.ffn_down.weight"),
        ("nothing", "blk.4.ffn_up.scale", UnsupportedError, "does not use: 'blk.4.ffn_up.scale'"),
    ],
)
def test_a_faulty_head(device, caplog, missing, extra, error, message):
    file = synthetic_model("qwen-tiny")
    remove = [name for name in file.tensors if name.startswith(missing)]
    file = edited(file, add=extra and {extra: floats(1, 2, 1)}, remove=remove)
    model = load_quickly(file, device)
    assert not model.mtp
    assert message in model.drafter
    assert f"Running without MTP: {model.drafter}" in caplog.text
    assert len(model.generate(PROMPT, 2, stop_tokens=()).tokens) == 2
    with pytest.raises(error, match=message):
        load_quickly(file, device, mtp=True)


@pytest.mark.usefixtures("references")
def test_a_head_in_its_own_file(device, tmp_path):
    whole = resized("qwen-tiny", pattern="D")
    write_gguf(
        edited(whole, remove=[name for name in whole.tensors if name.startswith("blk.0.")]), tmp_path / "head.gguf"
    )
    trunk = resized("qwen-tiny", pattern="D", mtp=False)
    models = load_quickly(trunk, device, mtp=tmp_path / "head.gguf"), load_quickly(whole, device, mtp=True)
    for model in models:
        model.generate(PROMPT, 2, draft_length=3, stop_tokens=())
    assert models[0].drafter == "the MTP head in head.gguf"
    assert models[0].engine.steps.drafts.any()
    assert torch.equal(models[0].engine.steps.drafts, models[1].engine.steps.drafts)
    for other, message in [
        (trunk, "has no MTP head"),
        (synthetic_model("qwen-27b", 1), "a hidden size of 5120, not 256"),
        (synthetic_model("nemotron-tiny", mtp=True), "is for 'nemotron_h_moe', not qwen35"),
    ]:
        with pytest.raises(ModelFileError, match=message):
            plan_load(trunk, device, other)


@pytest.mark.parametrize(("name", "value"), [("mtp_max", 0), ("mtp_max", 16), ("mtp_p_min", 2), ("batch", 65)])
def test_bad_settings(name, value):
    with pytest.raises(ValueError, match=f"{name} is {value}"):
        plan_load(synthetic_model("qwen-tiny"), "cpu", **{name: value})
