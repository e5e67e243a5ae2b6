"""Drafts must never change a reply. The heads are random, so known replies are put in as drafts."""

from dataclasses import replace

import pytest
import torch

from tests.models import TOKENS, assert_logits_agree, edited, floats, load_quickly, resized, smallest_qwen
from tritonkern.cache.states import CacheShape, RecurrentState
from tritonkern.engine import plan
from tritonkern.engine.decode_step import Drafter
from tritonkern.engine.generation import Options
from tritonkern.engine.planner import make_plan
from tritonkern.engine.runner import Runner
from tritonkern.model.loading import plan_load
from tritonkern.model.model import Model
from tritonkern.ref.accuracy import TOLERANCES, relative_error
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
    """The host runs a round ahead on the CPU too."""
    model = load_quickly(file, device, **{"mtp": True, "context": 48, **options})
    model.steps.lookahead = 1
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
    """One round that keeps one of two drafts, and one that keeps none."""
    file, prompt = smallest_qwen(experts=0, top_k=0, shared_ffn=0, architecture="qwen35"), [7, 200, 31]
    model = load_quickly(file, device, mtp=True, context=16)
    model.runner.padded_lengths = plan.PADDED_LENGTHS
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
    assert model.runner.lengths[0] == model.runner.cache.lengths[0] == len(PROMPT) + 4
    limited = drafted(model, PROMPT, reply, 1.0, 6, **options)
    assert (limited.tokens, limited.finish_reason, limited.drafts_made, limited.drafts_accepted) == (
        reply[:6],
        "length",
        7,
        5,
    )


def test_drafts_past_the_cache_and_the_context(model):
    (reply,) = plain_replies(model, [TOKENS[:30]], 99)
    small = Model(model.name, Runner(model.runner.decoder, replace(model.runner.plan, first_capacity=8)), None)
    small.steps.lookahead = 1
    result = drafted(small, TOKENS[:30], reply, 0.9, 99, draft_length=7)
    assert (result.tokens, len(reply), result.finish_reason) == (reply, 19, "context")


@pytest.mark.usefixtures("references")
@pytest.mark.parametrize("name", FILES)
def test_two_accepted_drafts_then_a_step_with_none(device, name):
    model = load_ahead(FILES[name](), device)
    plain, steps = without_mtp(model), model.steps
    reply = plain.generate(PROMPT, 6, stop_tokens=()).tokens
    drafter = ScriptedDrafter(model, [PROMPT], [[*reply[:3], reply[3] ^ 1]], 1.0)
    drafter.begin(0, 0)
    steps.begin(Options(), ())
    steps.start(0, model.runner.prefill(torch.tensor(PROMPT, device=device)), 99, steps.positions[0].clone())
    kept = [steps.run(1, drafts, drafter)[0, 1, :4].tolist() for drafts in (3, 0, 0)]
    assert kept == [[*reply[1:4], -1], [reply[4], -1, -1, -1], [reply[5], -1, -1, -1]]
    for ours, theirs in zip(*(each.runner.cache.states[0].recurrent_states() for each in (model, plain)), strict=True):
        assert relative_error(ours, theirs) <= (0 if device.type == "cuda" else TOLERANCES["scan"][torch.float32])


def test_a_prompt_can_follow_accepted_drafts(model, device):
    (reply,) = plain_replies(model, [PROMPT], 4)
    drafted(model, PROMPT, reply, 1.0, draft_length=3)
    with pytest.raises(ValueError, match="not yet in its state"):
        model.runner.checkpoint()
    logits = model.runner.prefill(torch.tensor(TOKENS[:3], device=device))
    assert_logits_agree(logits, model.logits(PROMPT + reply[:3] + TOKENS[:3])[-1:], model)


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
    cache = make_plan(synthetic_model(preset, 4), torch.device("meta")).meta_model.new_cache(CacheShape(1, 0, 3))
    pools = [pool for state in cache.states if isinstance(state, RecurrentState) for pool in (state.window, state.scan)]
    assert 0 < 4 * sum(pool.record.nbytes for pool in pools) <= sum(pool.states.nbytes for pool in pools)


def drafting(file, device="meta", **options):
    return make_plan(file, torch.device(device), **{"mtp": None, **options}).drafting


def test_when_the_head_is_used(monkeypatch):
    file = synthetic_model("qwen-tiny")
    monkeypatch.delenv("TRITONKERN_NO_MTP", raising=False)
    assert (drafting(file).drafts, drafting(file, "cpu", mtp=True, mtp_max=3).drafts) == (7, 3)
    assert drafting(file, "cpu") == plan.Drafting("on the CPU, MTP is off unless it is asked for")
    assert drafting(file, mtp=False) == plan.Drafting("MTP was turned off")
    assert drafting(synthetic_model("qwen-tiny", mtp=False)) == plan.Drafting("the file has no MTP head")
    monkeypatch.setenv("TRITONKERN_NO_MTP", "1")
    assert drafting(file) == plan.Drafting("TRITONKERN_NO_MTP is set")
    assert drafting(file, mtp=True).file is file


def test_a_head_that_does_not_fit_is_left_out(host_memory):
    file = synthetic_model("qwen-27b")
    host_memory(64 << 30)
    made = make_plan(file, torch.device("meta"), 4096)
    needed = (64 << 30) - made.stages[0].spare_bytes + max(tensor.nbytes for tensor in made.tensors)
    host_memory(needed)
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
    assert models[0].steps.drafts.any()
    assert torch.equal(models[0].steps.drafts, models[1].steps.drafts)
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
