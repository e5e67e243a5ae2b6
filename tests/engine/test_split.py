"""A split model against the same model in one piece. With one GPU, stages share it, or one of them is on the CPU."""

import operator
from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.engine.test_graphs import Tapes
from tests.models import MODELS, TOKENS, load_quickly, replanned, resized, smallest_nemotron, smallest_qwen
from tritonkern.cache.states import CacheShape
from tritonkern.engine import plan, planner
from tritonkern.engine.passes import PromptChunk
from tritonkern.engine.pipeline import StageRunner
from tritonkern.engine.planner import make_plan
from tritonkern.engine.runner import Runner
from tritonkern.engine.warmup import prepare_graphs
from tritonkern.model import loading
from tritonkern.nets.build import build_decoder, build_head
from tritonkern.nets.decoder import weights_of
from tritonkern.nets.reader import Placement, Reader
from tritonkern.ref.accuracy import TOLERANCES, relative_error
from tritonkern.runtime.errors import TooLargeError
from tritonkern.synthetic.model import synthetic_model
from tritonkern.timing.teacher_forcing import TeacherForcing
from tritonkern.timing.tg import ScriptedDrafter, without_mtp

GIB, CPU, META = 1 << 30, torch.device("cpu"), torch.device("meta")
GPUS = [torch.device("cuda", index) for index in range(3)]
PROMPTS = [TOKENS[:5], TOKENS[5:42], TOKENS[42:43], TOKENS[43:59]]
FILES = {
    "qwen": lambda: resized("qwen-tiny", pattern="D*D", ffn=256, keys={"full_attention_interval": 2}),
    "nemotron": lambda: resized("nemotron-tiny", pattern="ME*EM", mtp=True),
    "granite": MODELS["granite-tiny"],
}


def loaded(name, device, **options):
    """It pads and runs ahead on the CPU too, and its prompts take several passes."""
    model = load_quickly(FILES[name](), device, **{"mtp": name != "granite", "context": 64, **options})
    model.engine.limit_micro_batch(16)
    model.engine.runner.padded_lengths, model.engine.lookahead = plan.PADDED_LENGTHS, 1
    return model


def replies(model, drafts=None, **options):
    if drafts and model.mtp:
        options |= {"drafter": ScriptedDrafter(model, PROMPTS, drafts, 0.7), "draft_length": 3}
    results = model.generate_batch(PROMPTS, 8, stop_tokens=(), **{"draft_length": 0, **options})
    assert "drafter" not in options or 0 < sum(each.drafts_accepted for each in results) < 28
    return [each.tokens for each in results]


@pytest.mark.usefixtures("references")
@pytest.mark.parametrize(
    ("name", "stages", "kv_cache"), [("qwen", 2, None), ("nemotron", 3, "q8_0"), ("granite", 2, None)]
)
def test_repeated_requests_give_the_bits_of_the_unsplit_model(device, name, stages, kv_cache):
    whole, split = (loaded(name, where, batch=2, kv_cache=kv_cache) for where in (device, [device] * stages))
    assert split.devices == [device] * stages and len(split.engine.runner.pipeline.stages) == stages - 1
    expected, logits = replies(whole), whole.logits(TOKENS[:40])
    for _ in range(2):
        assert replies(split, expected) == expected
        assert torch.equal(split.logits(TOKENS[:40]), logits)
    shared = (
        model.generate_batch(PROMPTS, 3, share_passes=True, logprobs=1, draft_length=0) for model in (whole, split)
    )
    assert operator.eq(*([each.logprobs for each in results] for results in shared))


@pytest.mark.usefixtures("references")
def test_conversations_share_pages_on_every_stage(device):
    histories = []
    for where in (device, [device] * 3):
        model = loaded("qwen", where, context=128)
        chat = replanned(model, page_size=16, pages=9).conversation()
        results = [chat.send(text, 4, draft_length=2) for text in ("One", "Two", "Three")]
        histories.append([(each.tokens, each.cached_tokens) for each in results])
        assert results[-1].cached_tokens > 32
    assert histories[0] == histories[1]


@pytest.mark.usefixtures("references")
def test_each_stage_has_graphs_that_serve_every_request():
    model = loaded("qwen", [CPU] * 3, mtp_max=3)
    expected = replies(without_mtp(loaded("qwen", CPU)))
    for owner in (model.engine.runner, *model.engine.runner.pipeline.stages):
        owner.graphs = Tapes()
    prepare_graphs(model.engine, lambda actions, _: actions)
    captures = [graphs.captures for graphs in model.engine.runner.all_graphs()]
    assert replies(model, expected) == expected
    assert (
        [graphs.captures for graphs in model.engine.runner.all_graphs()] == captures
        and len(captures) == 3
        and all(captures)
    )


def test_through_the_kernels(device):
    tokens, logits = [token % 300 for token in TOKENS[:8]], []
    for where in (device, [device] * 2):
        forcing = TeacherForcing(load_quickly(smallest_nemotron(), where, context=16).engine)
        forcing.runner.padded_lengths = plan.PADDED_LENGTHS
        logits.append(torch.stack([forcing.prefill(tokens[:7]), forcing.decode([tokens[7:]])[0, 0]]))
    assert torch.equal(*logits)


@pytest.mark.large
@pytest.mark.parametrize("name", ["qwen", "nemotron"])
def test_long_prompts_in_flight_on_two_streams(device, name):
    tokens, logits = torch.randint(1000, (20000,)).tolist(), []
    for where in (device, [device] * 2):
        engine = load_quickly(FILES[name](), where, context=20000).engine
        engine.limit_micro_batch(2048)
        logits += [TeacherForcing(engine).prefill(tokens) for _ in range(3)]
    assert all(torch.equal(each, logits[0]) for each in logits)


@pytest.mark.large
@pytest.mark.parametrize("cpu_first", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_a_stage_on_the_cpu(device, name, cpu_first):
    split, whole = (
        loaded(name, [CPU, device] if cpu_first else [device, CPU], context=128),
        loaded(name, CPU, context=128),
    )
    split.engine.limit_micro_batch(80)
    expected = whole.logits(TOKENS[:100])
    errors = (split.logits(TOKENS[:100]).cpu() - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.isfinite().all() and errors.median() < TOLERANCES["block"][torch.bfloat16]
    first = replies(split)
    assert replies(split) == first
    # The CPU rounds by batch size, so a draft may decide a near tie.
    assert sum(one == other for one, other in zip(replies(split, first), first, strict=True)) >= 3


@pytest.mark.parametrize("kernels_first", [False, True])
def test_kernels_beside_references(device, monkeypatch, kernels_first):
    """What a GPU and a CPU stage do, with the interpreter for the GPU. The pass is long enough for 16-bit branches."""
    if device.type == "cuda":
        pytest.skip("test_a_stage_on_the_cpu runs the real thing")
    file, tokens = smallest_qwen(experts=0, top_k=0, shared_ffn=0, architecture="qwen35"), [*range(65)]
    dtypes = [torch.bfloat16, torch.float32][:: 1 if kernels_first else -1]
    decoder = build_decoder(
        Reader(file, CPU, dtypes[1], placements=(Placement(0, CPU, dtypes[0]), Placement(1, CPU, dtypes[1])))
    )
    runner, run = Runner(decoder, make_plan(file, [CPU] * 2, 65)), StageRunner._run

    def run_first_stage(*args):
        monkeypatch.setenv("TRITON_INTERPRET", str(int(kernels_first)))
        residual, branch = run(*args)
        monkeypatch.setenv("TRITON_INTERPRET", str(int(not kernels_first)))
        assert branch.dtype == dtypes[1]
        return residual, branch

    monkeypatch.setattr(StageRunner, "_run", run_first_stage)
    runner.cache.set_pages(0, [0])
    logits = runner.prefill([PromptChunk(tokens, 0, 0)]).logits
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    assert relative_error(logits, load_quickly(file, CPU).logits(tokens)[-1:]) < TOLERANCES["block"][torch.bfloat16]


@pytest.mark.usefixtures("references")
@pytest.mark.parametrize("name", ["qwen-tiny", "granite-tiny", "llama-tiny"])
def test_every_tensor_is_on_its_stage(name):
    file = synthetic_model(name)
    last = Reader(file, META, torch.bfloat16, copies_embedding=True)
    decoder = build_decoder(
        replace(last, placements=(Placement(0, CPU, torch.float32), Placement(2, META, torch.bfloat16)))
    )
    states = decoder.new_cache(CacheShape(1, 4, 1)).states
    for stage, blocks in zip(decoder.stages, ({0, 1}, {2, 3}), strict=True):
        for (index, norm, block), state in zip(decoder.layers[stage.layers], states[stage.layers], strict=True):
            rope = [block.rope.frequencies] if getattr(block, "rope", None) else []
            assert index in blocks
            assert {each.device for each in (norm, *rope, *weights_of(block), *state.tensors())} == {stage.device}
    assert (decoder.embedding.device, decoder.output.device) == (CPU, META)
    assert name != "qwen-tiny" or build_head(last, decoder).embedding.device == META


def planned(free, devices, file="nemotron-super", **options):
    return make_plan(synthetic_model(file), devices, **options, free_on=lambda device: free[device] * GIB)


def test_blocks_follow_free_memory():
    for sizes in ((63, 63), (70, 30), (24, 48, 24)):
        made = planned(dict(zip(GPUS, sizes, strict=False)), GPUS[: len(sizes)], context=131072)
        assert [block for stage in made.stages for block in stage.blocks] == list(range(88))
        fullness = [stage.least_bytes(131072) / stage.free for stage in made.stages]
        assert 0.9 * max(fullness) < min(fullness) <= max(fullness) <= 1
        assert sum(stage.memory.weights for stage in made.stages) == pytest.approx(1.05 * made.file_bytes)


def test_the_cpu_takes_only_what_the_gpu_cannot():
    for gpu, blocks in ((200, range(1, 2)), (64, range(15, 25))):
        assert len(planned({GPUS[0]: gpu, CPU: 500}, [CPU, GPUS[0]]).stages[0].blocks) in blocks


def test_the_head_gets_a_copy_of_the_embedding():
    free = dict.fromkeys(GPUS, 64)
    copies = [
        planned(free, devices, "qwen-27b", mtp=mtp).copies_embedding
        for devices, mtp in ((GPUS[:2], True), (GPUS[:2], False), (GPUS[:1] * 2, True))
    ]
    assert copies == [True, False, False]


def test_a_prompt_is_cut_so_that_stages_overlap():
    made = planned(dict.fromkeys(GPUS, 63), GPUS[:2], context=131072)
    assert [made.micro_batch(prompt) for prompt in (4096, 16384, 131072, None)] == [2048, 4096, 16384, 16384]


def test_a_model_too_large_for_one_card_is_split_by_default(monkeypatch):
    file, free = synthetic_model("nemotron-super"), dict.fromkeys(GPUS, 63 * GIB)
    monkeypatch.setattr(loading, "make_plan", partial(make_plan, free_on=free.get))
    monkeypatch.setattr(planner, "memory_advice", lambda device: "")
    monkeypatch.setattr(loading, "choose_devices", lambda device: GPUS[:1])
    monkeypatch.setattr(loading, "wider_choices", lambda best: [GPUS[:2], GPUS[1:2]])
    assert loading.plan_load(file)[1].devices == GPUS[:2]
    assert loading.plan_load(synthetic_model("qwen-27b"))[1].devices == GPUS[:1]
    with pytest.raises(TooLargeError, match=r"cuda:0 has 63\.00 GiB free"):
        loading.plan_load(file, "cuda:0")
    free.update(dict.fromkeys(GPUS, 30 * GIB))
    with pytest.raises(TooLargeError, match=r"needs 4\d\.\d+ GiB for blocks 0 to 4\d of 88 .* has 30\.00 GiB free"):
        loading.plan_load(file)


@pytest.mark.parametrize(
    ("device", "error", "message"),
    [
        ([], ValueError, "empty list"),
        (["cpu"] * 4, ValueError, "only 3 blocks"),
        (["cpu", None], TypeError, "NoneType"),
    ],
)
def test_bad_lists(device, error, message):
    with pytest.raises(error, match=message):
        loading.plan_load(synthetic_model("llama-tiny"), device)
