import pytest
import torch
import triton

from tests.models import MODELS
from tests.processes import run_without_interpreter
from tritonkern.engine.decode_step import DecodeSteps, Joining, Sampler
from tritonkern.engine.passes import PromptChunk
from tritonkern.engine.planner import make_plan
from tritonkern.engine.request import Request
from tritonkern.engine.runner import Runner
from tritonkern.engine.warmup import model_launches
from tritonkern.model.loading import load, read_decoder
from tritonkern.runtime.compiling import distinct
from tritonkern.runtime.device import KNOWN_DEVICES
from tritonkern.runtime.launch import recording
from tritonkern.synthetic.model import synthetic_model, write_gguf
from tritonkern.timing.profile import kernel_shares

LENGTHS = (1, 2, 3, 9, 16, 17, 63, 67, 74, 129, 200, 300, 500, 777, 1000, 1500, 3000, 5000, 6001, 11000, 16383)
CONTROLS = (
    {"temperature": 0.7, "top_p": 0.9, "logprobs": 5},
    {"share_passes": True, "cache_prompt": True, "repetition_penalty": 1.1, "logit_bias": {3: -1.0}},
    {"share_passes": True, "prompt_logprobs": 2, "lookup": False},
)


def test_recorded_passes_reach_every_variant():
    """Triton tells variants apart only outside its interpreter, so this runs the file's last lines in a new process."""
    done = run_without_interpreter(__file__)
    assert done.returncode == 0, done.stderr


@pytest.mark.large
@pytest.mark.parametrize(("name", "stages"), [("nemotron-tiny", 1), ("qwen-tiny", 1), ("qwen-tiny", 2)])
def test_nothing_is_compiled_or_captured_after_the_warm_up(device, monkeypatch, name, stages):
    monkeypatch.delenv("TRITONKERN_NO_WARMUP", raising=False)
    model, compiled = load(MODELS[name](), [device] * stages, batch=5), []
    captures = [graphs.captures for graphs in model.engine.runner.all_graphs()]
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    for length in LENGTHS:
        assert len(model.generate([5] * length, 3, stop_tokens=()).tokens) == 3
    for options in CONTROLS:
        model.generate_batch([[length % 1000] * length for length in LENGTHS[:-3]], 20, **options)
    assert not compiled
    assert [graphs.captures for graphs in model.engine.runner.all_graphs()] == captures


@pytest.mark.large
@pytest.mark.parametrize("name", ["nemotron-tiny", "qwen-tiny"])
def test_loading_has_run_each_of_torch_s_kernels_that_a_request_runs(device, monkeypatch, tmp_path, name):
    """Their code is loaded at first use, which takes milliseconds."""
    monkeypatch.delenv("TRITONKERN_NO_WARMUP", raising=False)
    write_gguf(MODELS[name](), path := tmp_path / "model.gguf")
    model, generator = load(path, device), torch.get_rng_state()
    at_load = {share.name for share in kernel_shares(lambda: load(path, device), device)}
    assert torch.equal(torch.get_rng_state(), generator)

    def requests():
        for length, options in (1, {}), (67, {"seed": 1}), (1024, {"stop_tokens": [3]}), (2048, {"temperature": 0.7}):
            model.generate([5] * length, 3, **options)
        for _ in range(2):
            model.generate([5, 6] * 40, 9, cache_prompt=True, share_passes=True, presence_penalty=0.1)

    in_requests = {share.name for share in kernel_shares(requests, device)}
    assert not {name for name in in_requests - at_load if "at::" in name or "nvjet" in name}


def missed_kernels(file, props, stages=1, kv_cache=None):
    made = make_plan(
        file, [torch.device("meta")] * stages, slots=5, mtp=None, kv_cache=kv_cache, free_on=lambda _: 64 << 30
    )
    warmed = model_launches(made, props)
    decoder = read_decoder(file, made)
    with recording(props) as launches:
        steps = DecodeSteps(Runner(decoder, made))
        for index, length in enumerate(LENGTHS):
            for count in {1, min(index % 4 + 2, length)}:
                chunks = [PromptChunk([0] * (length // count), slot, 0) for slot in range(count)]
                logits, outputs = steps.runner.prefill(chunks, with_outputs=index % 3 == 0)
                list(steps.runner.logits(outputs, 0, min(length // count, 600)) if outputs else ())
                steps.rows = index % (6 - count)
                joining = [Joining(Request([0], 5), 0, [0], 5)] * count
                steps.join(joining, logits[:count].clone(), Sampler(index % 2 == 0, index % 3 == 0))
        steps.runner.commit(1, 2)
        for batch in 1, 5:
            for drafts in range(made.drafting.drafts + 1):
                steps.draft(batch, drafts or 1), steps.verify(batch, drafts), steps.accept(batch, drafts)
    return {str(launch.kernel) for launch in distinct(warmed + launches, props)[len(warmed) :]}


if __name__ == "__main__":
    for arch in ("gfx90a", "gfx1151", "sm_90"):
        for file in (synthetic_model("nemotron-super", 8), synthetic_model("qwen-27b", 4)):
            assert not (missed := missed_kernels(file, KNOWN_DEVICES[arch])), (arch, file.name, missed)
            assert arch != "gfx90a" or not (missed := missed_kernels(file, KNOWN_DEVICES[arch], 3, "q8_0")), (
                file.name,
                missed,
            )
