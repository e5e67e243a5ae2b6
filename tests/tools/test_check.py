import json
import os
import shutil
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.calls import Calls
from tests.faults import changing_launches, wrapping_op
from tests.models import edited, resized
from tests.runtime.op_cases import CASES
from tritonkern.runtime.device import KNOWN_DEVICES
from tritonkern.synthetic.model import write_gguf
from tritonkern.tools.cli import main
from tritonkern.validation.cases import TINY
from tritonkern.validation.check import model_checks, op_checks
from tritonkern.validation.check.model_checks import ModelChecks, check_placement
from tritonkern.validation.check.report import FAIL, PASS, SKIP, Report
from tritonkern.validation.health import Health

QUICKLY = "--needle", "200", "--skip", "ops"


@pytest.fixture
def check(device, tmp_path, capsys, monkeypatch):
    """Returns the exit status, the stored report, stdout and stderr."""

    def run(*arguments):
        status = main(["check", *map(str, arguments), "--device", str(device)])
        path = tmp_path / "tritonkern-check.json"
        return status, Report.read(path) if path.exists() else None, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    return run


@pytest.fixture(scope="module")
def file():
    return resized("mamba2-tiny", pattern="M", state_dim=32)


@pytest.fixture(scope="module")
def model(file, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "tiny.gguf"
    write_gguf(file, path)
    return path


@pytest.fixture
def two_ops(monkeypatch):
    all_cases, labels = op_checks.all_cases, ("ssd_scan", "ffn_activation silu")
    monkeypatch.setattr(op_checks, "matmul_cases", lambda *_: ())
    monkeypatch.setattr(op_checks, "all_cases", lambda *args: (c for c in all_cases(*args) if c.label in labels))


def test_every_registered_op_has_a_case():
    with Calls() as calls:
        for case in op_checks.all_cases(torch.device("meta"), TINY):
            case.launches(KNOWN_DEVICES["gfx90a"])
    assert {op.name().partition("::")[2] for op, _ in calls.seen if op.namespace == "tritonkern"} == set(CASES)


def test_every_op_passes(check):
    status, report, out, _ = check()
    assert (status, report.named(FAIL), report.finished) == (0, [], True), out
    assert len(report.named(PASS)) > 100 and out.strip() == report.markdown()


@pytest.mark.parametrize(
    ("label", "kernel", "stride"),
    [("ssd_scan", "ssd_prepare_kernel", "dt_stride"), ("ffn_activation silu", "ffn_activation_kernel", "up_stride")],
)
def test_fails_on_a_wrong_stride(check, two_ops, device, label, kernel, stride):
    """Rows are read too close together, which stays inside the tensor."""

    def halve(launch):
        index = launch.kernel.arg_names.index(stride)
        return launch._replace(args=(*launch.args[:index], launch.args[index] // 2, *launch.args[index + 1 :]))

    with changing_launches(device, kernel, halve):
        status, report, out, err = check()
    assert (status, report.named(FAIL)) == (1, [label])
    assert "1 FAIL" in out and err.endswith(f"tritonkern: {label!r} failed\n")
    assert check("--show", "tritonkern-check.json")[:3] == (1, report, out)


def test_an_op_that_raises_fails_and_the_others_still_run(check, two_ops, device):
    with changing_launches(device, "ssd_scan_kernel", lambda launch: 1 / 0):
        status, report, out, _ = check()
    assert (status, report.named(FAIL)) == (1, ["ssd_scan"])
    assert "ZeroDivisionError" in out and "ffn_activation silu" in report.named(PASS)


def test_a_run_that_dies_leaves_its_report(check, two_ops, device):
    def interrupt(launch):
        raise KeyboardInterrupt

    with changing_launches(device, "ffn_activation_kernel", interrupt):
        status, report, *_ = check()
    assert (status, report.finished, report.named(PASS)[-1]) == (130, False, "ssd_scan")
    assert check("--show", "tritonkern-check.json")[0] == 1


def test_stops_at_the_set_temperature_and_fails_on_a_reset(check, two_ops, monkeypatch):
    readings = count(79.0)
    monkeypatch.setattr(Health, "_celsius", lambda self: next(readings))
    monkeypatch.setattr(Health, "resets", lambda self: 1)
    status, report, out, _ = check("--max-temperature", 80)
    assert (status, len(report.named(PASS))) == (1, 1)
    assert report.named(FAIL) == ["highest temperature, C", "driver resets"] and "at 80 C" in out


def test_a_model_is_held_against_the_reference_and_a_baseline(check, model, references):
    status, report, out, _ = check(model, *QUICKLY, "--save-baseline", "good.json")
    assert status == 0, out
    assert {"KL divergence", "top-1 disagreement", "every op ran on the device"} <= set(report.named(PASS))
    assert {"known answer: capital", "needle in 200 tokens"} <= set(report.named(SKIP))  # its weights are random
    status, _, out, _ = check(model, *QUICKLY, "--baseline", "good.json")
    assert status == 0 and "against a baseline" in out and "the baseline misses it too" in out

    with wrapping_op("gated_group_norm", lambda call, args: call(args | {"x": args["gate"], "gate": args["x"]})):
        status, report, *_ = check(model, *QUICKLY, "--baseline", "good.json", "--save-baseline", "bad.json")
    assert status == 1 and {"blocks", "KL divergence", "top-1 disagreement"} <= set(report.named(FAIL))
    assert "No such file" in check(model, "--baseline", "bad.json")[3]


def test_a_split_model_with_a_q8_0_cache(device, references, tmp_path, capsys):
    write_gguf(resized("llama-tiny", pattern="**", ffn=64), path := tmp_path / "tiny.gguf")
    where = "--device", f"{device},{device}", "--kv-cache", "q8_0", "--report", str(tmp_path / "report.json")
    assert main(["check", str(path), *where, "--skip", "ops", "answers", "needle"]) == 0, capsys.readouterr()
    report = Report.read(tmp_path / "report.json")
    assert (report.setting["KV cache"], report.setting["split over"]) == ("q8_0", f"{device}, {device}")
    assert {"block 0 (Attention)", "block 1 (Attention)", "KL divergence"} <= set(report.named(PASS))


@pytest.fixture
def checks(file, references):
    return ModelChecks(file, torch.device("cpu"), None, False, 1000)


def test_known_answers_and_the_needle_need_the_right_reply(checks, monkeypatch):
    prompts = []

    def generate(prompt, *_):
        prompts.append(prompt)
        return SimpleNamespace(text=" Paris, 7294")

    monkeypatch.setattr(checks.model, "generate", generate)
    results = checks.run(("requests", "placement", "blocks", "logits"))
    assert [result.status for result in results] == [PASS, FAIL, FAIL, PASS]
    assert 900 < len(checks.model.tokenizer.encode(prompts[-1])) <= 1000 and prompts[-1].count("7294") == 1


@pytest.mark.parametrize(("first", "status"), [(0.12, PASS), (0.6, FAIL)])
def test_the_first_request_must_not_stall(checks, monkeypatch, first, status):
    times = iter([first] + [0.1] * 9)
    monkeypatch.setattr(model_checks, "seconds", lambda action, device: next(times))
    monkeypatch.setattr(checks.model, "devices", [torch.device("cuda")])
    assert next(checks.run())[:3] == ("seconds of the first request", status, first)


def test_decoding_must_agree_with_prefill_and_with_itself(checks, monkeypatch):
    replies = (SimpleNamespace(tokens=[token] * 12) for token in count(300))
    monkeypatch.setattr(checks.model, "generate", lambda *args, **options: next(replies))
    results = checks.run(("placement", "blocks", "logits", "answers", "needle"))
    assert [result.status for result in results] == [SKIP, FAIL, FAIL]


def test_an_op_on_another_device_is_named(checks):
    (result,) = check_placement(lambda: checks.model.logits([1, 2]), torch.device("cuda", 0))
    assert result.status == FAIL and "tritonkern::ssd_scan" in result.note


def test_a_file_without_a_tokenizer_skips_the_text(file, references):
    bare = edited(file)
    bare = type(bare)(
        bare.name, {k: v for k, v in bare.metadata.items() if "tokenizer" not in k}, bare.tensors, file.source
    )
    results = list(ModelChecks(bare, torch.device("cpu"), None, True, 1000).run(("requests", "blocks")))
    assert [result.status for result in results] == [PASS] * 4 + [SKIP] * 4


def test_bad_requests_get_one_line(check):
    for arguments, cause in (["missing.gguf"], "missing.gguf"), (["--baseline", "b.json"], "need a model"):
        status, report, out, err = check(*arguments)
        assert (status, report, out) == (1, None, "") and cause in err


def test_no_output_replaces_an_input_or_another_file(check, model, tmp_path):
    (tmp_path / "link").symlink_to(model)
    (tmp_path / "second-part.gguf").write_bytes(model.read_bytes())
    shutil.copy(Path(__file__).parents[1] / "validation/version_1/baseline.json", "baseline")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for options in (
        *([flag, name] for flag in ("--report", "--save-baseline") for name in (model, "link", "second-part.gguf")),
        ["--report", "baseline"],
        ["--baseline", "baseline", "--save-baseline", "./baseline"],
        ["--report", "new", "--save-baseline", "new"],
    ):
        status, _, out, err = check(model, *options)
        assert (status, out, err.count("\n")) == (1, "", 1) and "cannot write" in err
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_a_fifo_gets_one_report(check, two_ops, tmp_path):
    os.mkfifo("fifo")
    with open(os.open("fifo", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert check("--report", "fifo")[0] == 0
        assert json.load(reader)["finished"] and (tmp_path / "fifo").is_fifo()
