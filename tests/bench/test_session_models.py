"""The runtimes that are built on torch, on tiny models."""

import json
import shutil

import pytest
import torch

import tritonkern as tk
from bench.protocol import ROOT
from bench.protocol.jobs import JobReport
from bench.protocol.spec import Ours, Transformers, read_spec
from bench.protocol.torch_engines import Tritonkern
from bench.protocol.workload import freeze, read_manifest, sha256
from tests.bench.sessions import SAMPLES, Bench
from tests.disks import full_disk
from tritonkern.synthetic.model import synthetic_model, write_gguf

pytestmark = pytest.mark.usefixtures("references")
PROMPT = [5, 6, 7, 8, 9]


def test_the_smoke_spec(tmp_path):
    bench = Bench(tmp_path)
    bench.spec = ROOT / "bench/specs/smoke.toml"
    assert bench.run() == 0, bench.stderr
    assert {cell["mode"] for cell in bench.session["cells"]} == {"prefill", "generate", "fixed"}
    (pair,) = bench.session["pairs"]
    assert pair["identical"] and pair["common_prefix"] == 8


def test_the_mi210_spec_with_a_tiny_model_and_two_stages_on_one_device(tmp_path, device):
    bench = Bench(tmp_path)
    shutil.copy(ROOT / "bench/specs/mi210.toml", bench.spec)
    write_gguf(synthetic_model("nemotron-tiny", 4), tmp_path / "tiny.gguf")
    bench.edit("~/models/Nemotron-3-Super-120B-Q4_K_M.gguf", "tiny.gguf")
    bench.edit('["cuda:0", "cuda:1"]', str([str(device)] * 2))
    bench.edit("environment = {}", 'environment = { OMP_NUM_THREADS = "1", TRITONKERN_NO_WARMUP = "1" }')
    bench.edit("[4096, 16384]", "[40]")
    bench.spec.write_text(bench.spec.read_text().rpartition("[[jobs]]")[0].replace(', "llama"]', "]"))
    freeze(bench.spec)
    assert bench.run() == 0, bench.stderr
    assert bench.report(0)["job"]["settings"]["load"]["kv_cache"] == "q8_0" and len(bench.report(0)["runs"]) == 3


def test_freezing_the_smoke_spec_again_changes_nothing(tmp_path):
    spec = tmp_path / "smoke.toml"
    shutil.copy(ROOT / "bench/specs/smoke.toml", spec)
    assert sha256(freeze(spec)) == read_spec(ROOT / "bench/specs/smoke.toml").manifest_sha256


def test_freezing_pins_tokens_and_files_and_changes_one_value_of_the_spec(tmp_path):
    bench = Bench(tmp_path)
    bench.edit(read_spec(bench.spec).manifest_sha256, "")
    assert bench.run() == 1 and "--freeze" in bench.stderr
    (tmp_path / "toy.gguf").unlink()
    write_gguf(synthetic_model("llama-tiny", 1), tmp_path / "toy.gguf")
    bench.spec.write_text(bench.spec.read_text().replace("one two three four five six", "Hi"), newline="\r\n")
    before = bench.spec.read_bytes()
    manifest = freeze(bench.spec)
    pinned = read_spec(bench.spec).manifest_sha256
    assert bench.spec.read_bytes().replace(pinned.encode(), b"") == before
    toy = read_manifest(manifest, pinned).models["toy"]
    assert toy.files == {"toy.gguf": sha256(tmp_path / "toy.gguf")}
    assert (toy.cases["count"].tokens, toy.cases["count"].stop_tokens) == (list(b"Hi"), [999])


def test_a_freeze_that_fails_changes_no_file(tmp_path):
    shutil.copy(ROOT / "bench/specs/smoke.toml", spec := tmp_path / "smoke.toml")
    (manifest := tmp_path / "smoke.manifest.json").write_text('{"format": 1, "models": {}}')
    before = {path: path.read_bytes() for path in (spec, manifest)}
    with pytest.raises(OSError, match="too large"), full_disk(len(before[spec]) - 1):
        freeze(spec)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}
    manifest.write_text('{"mine": 1}')
    with pytest.raises(FileExistsError, match="it is no manifest"):
        freeze(spec)


@pytest.fixture(params=["tritonkern", "transformers"])
def engine(request, tmp_path, device):
    job, common = JobReport.read(SAMPLES / "report.json", json.loads).job, {"adapter": "stock", "environment": {}}
    job.files = {str(tmp_path / "tiny.gguf"): ""}
    write_gguf(synthetic_model("llama-tiny", 2), tmp_path / "tiny.gguf")
    if request.param == "tritonkern":
        job.settings = Ours(kind="tritonkern", load={"device": str(device), "mtp": False}, micro_batch=3, **common)
        engine = Tritonkern(job)
    else:
        pytest.importorskip("accelerate")
        job.settings = Transformers(kind="transformers", device=str(device), dtype="float32", **common)
        engine = pytest.importorskip("bench.peers.stock_transformers").StockTransformers(job)
    engine.load()
    yield engine
    engine.unload()


def test_both_loops_write_the_likeliest_tokens_and_stop_alike(engine, device):
    tokens = engine.controlled(PROMPT, 5, []).tokens
    assert engine.stock(PROMPT, 5, []).tokens == tokens
    for reply in (engine.controlled(PROMPT, 5, tokens[2:3]), engine.stock(PROMPT, 5, tokens[2:3])):
        assert (reply.tokens, reply.finish_reason) == (tokens[: tokens.index(tokens[2])], "stop")

    fixed = engine.controlled(PROMPT[:2], 4, [], PROMPT[2:]).tokens
    logits = tk.load(engine.path, "cpu").logits(PROMPT)[1:]
    slack = 1e-3 if device.type == "cpu" else 0.1  # 16-bit activations may swap tokens that nearly tie
    assert (logits[range(4), fixed] >= logits.amax(1) - slack).all()


def test_logits_that_are_not_finite_are_not_timed(engine, monkeypatch):
    monkeypatch.setattr(engine, "next_logits", lambda *_: torch.tensor([1.0, torch.nan, 2.0]))
    with pytest.raises(ValueError, match="not finite"):
        engine.feed(PROMPT, fresh=True)
