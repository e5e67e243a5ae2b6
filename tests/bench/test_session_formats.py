"""Specs, manifests, reports and session.json. The files in session_v1 are frozen: a new format gets new ones."""

import json
import re

import pytest

from bench.protocol import ROOT, machine
from bench.protocol.jobs import JobReport, plan
from bench.protocol.spec import read_spec
from bench.protocol.summary import JobResult, Session, write_summary
from bench.protocol.workload import pin_files, read_manifest, shards
from tests.bench.sessions import SAMPLES, Bench, grid, runtime

OURS = """[runtimes.ours]
kind = "tritonkern"
adapter = "controlled"
micro_batch = "auto"
environment = {}
"""


def jobs_of(path):
    spec = read_spec(path)
    return plan(spec, read_manifest(path.with_name(spec.manifest), spec.manifest_sha256), path.parent)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "format = 2", "format: Input should be 1"),
        ("warm_ups = 2\n", "", "policy.warm_ups: Field required"),
        ("warm_ups", "warmups", "policy.warmups: Extra inputs"),
        ("measured = 4", "measured = 0", "policy.measured"),
        ("measured = 4", "measured = true", "policy.measured"),
        ("reload = false", 'reload = "no"', "policy.reload"),
        ("cell_seconds = 60", "cell_seconds = nan", "policy.cell_seconds"),
        ('"llama.cpp"', '"vllm"', "'tritonkern', 'llama.cpp', 'transformers'"),
        ("[runtimes.stock]", '[runtimes."../stock"]', "../stock"),
        ('models = ["toy"]', 'models = ["big"]', "there is no [models.big]"),
        ('path = "toy.gguf"', "", "either path or synthetic"),
        ("stop = true", "stop = true\nrandom = 5", "one of chat, text and random"),
        ("one two", "uno two", "cases.count is not as the manifest has it"),
        ('path = "toy.gguf"', 'synthetic = {preset = "a", layers = 1, seed = 0, mtp = false}', "models.toy is not as"),
        ('["all"]', "[7]", "needs 7 tokens, but cases.count has 6"),
        ("context = 64", "context = 6", "context is 6, but cases.count needs 9"),
        ("new_tokens = 1", "new_tokens = 2", "must be 1 in prefill mode"),
        ("[[jobs]]", grid("pair", ["stock"], 1, 2) + "[[jobs]]", "two different runtimes"),
        ("[[jobs]]", grid("fixed", ["stock"], 1, 2) + "[[jobs]]", "a stock loop cannot be fed"),
        ("[[jobs]]", runtime("x", "controlled") + grid("fixed", ["x"], 5, 3) + "[[jobs]]", "needs 7 tokens"),
        ("[[jobs]]", OURS + 'load = {device = "cpu"}\n[[jobs]]', "mtp as true or false"),
        ("[[jobs]]", OURS + 'load = {device = "cpu", mtp = true}\n[[jobs]]', "does not draft"),
    ],
)
def test_a_bad_spec_names_its_cause(tmp_path, old, new, message):
    bench = Bench(tmp_path)
    bench.edit(old, new)
    with pytest.raises(ValueError, match=re.escape(message)) as caught:
        jobs_of(bench.spec)
    assert "\n" not in str(caught.value)


def test_a_spec_as_windows_saves_it(tmp_path):
    bench, text = Bench(tmp_path), (SAMPLES / "spec.toml").read_text()
    bench.spec.write_text(text, "utf-8-sig", newline="\r\n")
    assert read_spec(bench.spec) == read_spec(SAMPLES / "spec.toml")
    bench.spec.write_text(text, "utf-16")
    with pytest.raises(ValueError, match="save it as UTF-8"):
        read_spec(bench.spec)


@pytest.mark.parametrize("path", sorted(ROOT.glob("bench/specs/*.toml")), ids=lambda path: path.stem)
def test_a_shipped_spec_is_frozen_unless_it_needs_a_download(path):
    spec = read_spec(path)
    if any(model.path for model in spec.models.values()):
        assert not spec.manifest_sha256
    else:
        assert jobs_of(path)


def test_every_part_of_a_split_model_is_pinned(tmp_path):
    paths = [tmp_path / f"m[1]-0000{part}-of-00002.gguf" for part in (1, 2)]
    for path in (*paths, tmp_path / "m[1]-00001-of-00003.gguf"):
        path.touch()
    assert shards(paths[0]) == paths

    spec = read_spec(SAMPLES / "spec.toml")
    model, frozen = spec.models["toy"], read_manifest(SAMPLES / spec.manifest, spec.manifest_sha256).models["toy"]
    model.path, frozen.files = paths[0].name, {path.name: "0" * 64 for path in paths}
    paths[1].unlink()
    with pytest.raises(ValueError, match=r"the manifest pins .*00002-of"):
        pin_files("toy", model, frozen, tmp_path, tmp_path)


def test_the_version_1_report_gives_the_version_1_session(tmp_path):
    report, frozen = JobReport.read(SAMPLES / "report.json", json.loads), (SAMPLES / "session.json").read_text()
    report.check(report.job, 0)
    results = [JobResult(report.job, "ok", None, 0, report)]
    session = Session("ok", None, read_spec(SAMPLES / "spec.toml"), {"toy": report.job.files}, results)
    assert session.write(tmp_path) == json.loads(frozen, parse_float=lambda text: pytest.approx(float(text)))
    assert "110.0 (86.0 to 134.0)" in write_summary(json.loads(frozen), tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda report: report.update(format=2), "format"),
        (lambda report: report.update(status="failed"), "exited with 0"),
        (lambda report: report.update(system={}), "does not describe"),
        (lambda report: report["runs"].pop(), "not those of the policy"),
        (lambda report: report["runs"][3].update(load_seconds=1.0), "not those of the policy"),
        (lambda report: report["runs"][3].update(tokens=[]), "0 of 1 tokens"),
        (lambda report: report["runs"][3].update(priming_seconds=None), "must be primed"),
        (lambda report: report["runs"][3].update(first_token_seconds=float("nan")), "first_token_seconds"),
    ],
)
def test_a_report_is_checked_against_its_job(tmp_path, change, message):
    job, report = (
        JobReport.read(SAMPLES / "report.json", json.loads).job,
        json.loads((SAMPLES / "report.json").read_text()),
    )
    change(report)
    (tmp_path / "report.json").write_text(json.dumps(report))
    with pytest.raises(ValueError, match=message):
        JobReport.read(tmp_path / "report.json", json.loads).check(job, 0)


def test_device_memory_is_summed_over_cards_and_pools(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "DRM", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert machine.used_device_bytes() is None
    for node in ("renderD128", "renderD129", "card0"):  # card0 is renderD128 again
        (tmp_path / node / "device").mkdir(parents=True)
        (tmp_path / node / "device/mem_info_vram_used").write_text("100\n")
        (tmp_path / node / "device/mem_info_gtt_used").write_text("5\n")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 3; echo '[N/A]'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert machine.used_device_bytes() == 210 + (3 << 20)
