import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.faults import wrapping_op
from tests.models import MODELS, resized
from tritonkern.model.loading import load
from tritonkern.synthetic.model import write_gguf
from tritonkern.timing.pp import default_model
from tritonkern.tools.cli import main


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "tiny.gguf"
    write_gguf(MODELS["nemotron-tiny"](), path)
    return str(path)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "qwen.gguf"
    write_gguf(resized("qwen-tiny", pattern="D", ffn=256), path)
    return str(path)


@pytest.fixture
def run(device, references, monkeypatch, capsys):
    monkeypatch.setenv("TRITONKERN_NO_WARMUP", "1")
    monkeypatch.setenv("TRITONKERN_STREAM_K", "")
    return lambda *arguments: (main([*arguments, "--device", str(device)]), *capsys.readouterr())


def test_generate(run, path, device):
    model = load(path, device)
    status, out, err = run("generate", path, "-p", "hi", "--raw", "-n", "3")
    assert (status, out) == (0, model.generate("hi", 3).text + "\n")
    assert "2 prompt tokens" in err
    assert "stopped at --max-tokens" in err
    messages = [{"role": "system", "content": "be"}, {"role": "user", "content": "hi"}]
    _, out, _ = run("generate", path, "-p", "hi", "--system", "be", "-n", "3", "--temperature", "1", "--seed", "4")
    assert out == model.generate(messages, 3, 1.0, seed=4).text + "\n"


@pytest.mark.parametrize(
    ("options", "message"), [(["--top-p", "2"], "top_p is 2.0"), (["--context", "4"], "do not fit the context of 4")]
)
def test_errors_are_one_line(run, path, options, message):
    status, out, err = run("generate", path, "-p", "hello", *options)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


def test_drafting_changes_no_text(run, qwen):
    plain, drafted = (
        run("generate", qwen, "-p", "hi", "-n", "5", *flags)
        for flags in (["--no-mtp"], ["--mtp", qwen, "--mtp-max", "2"])
    )
    assert plain[:2] == drafted[:2]
    assert ("drafts accepted" in plain[2], "drafts accepted" in drafted[2]) == (False, True)


def test_chat(run, qwen, device, monkeypatch):
    conversation = load(qwen, device).conversation("be")
    first, second = (conversation.send(text, 3).text for text in ("hi", "more"))
    monkeypatch.setattr(sys, "stdin", io.StringIO("hi\n\nmore\n/clear\nhi\n/exit\nunread\n"))
    status, out, err = run("chat", qwen, "--system", "be", "-n", "3")
    assert (status, out) == (0, f"{first}\n{second}\n{first}\n")
    assert ["cached" in line for line in err.splitlines()] == [False, True, True]  # a cached prefix outlives /clear


def test_plan_reads_no_weight(run, qwen, monkeypatch, device):
    monkeypatch.setattr("tritonkern.files.upload.Streamer.fill", lambda *_: pytest.fail("a weight was read"))
    report = json.loads(run("plan", qwen, "--mtp", qwen, "--context", "100", "--json")[1])
    assert report["drafter"] == {
        "mtp": True,
        "lookup": device.type == "cuda",
        "note": "the MTP head in qwen.gguf",
        "max": 7,
        "p_min": 0,
    }
    assert sum(each["bytes"] for each in report["formats"].values()) == report["model"]["bytes"]
    assert report["model"]["bytes"] < report["memory"]["weights"] < report["memory"]["total"] < report["memory"]["free"]
    assert report["memory"]["kv_cache"] == report["context"]["allocated"] * report["context"]["bytes_per_token"] > 0
    status, out, _ = run("plan", qwen, "--no-mtp")
    assert (status, [line.split()[0] for line in out.splitlines()[1:3]]) == (0, ["device", "memory"])
    assert "none: MTP was turned off" in out


def test_every_command_splits_and_keeps_q8_0(run, path, device, capsys, monkeypatch):
    def split(*arguments):
        assert main([*arguments, "--device", f"{device},{device}", "--kv-cache", "q8_0"]) == 0
        return capsys.readouterr().out

    reply = load(path, device, kv_cache="q8_0").generate([{"role": "user", "content": "hi"}], 3).text + "\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO("hi\n"))
    assert split("generate", path, "-p", "hi", "-n", "3") == split("chat", path, "-n", "3") == reply
    report = json.loads(split("plan", path, "--json"))
    first, last = report["stages"]
    assert (first["blocks"][0], first["blocks"][1] + 1, 5) == (0, *last["blocks"])
    assert report["memory"]["total"] == first["memory"]["total"] + last["memory"]["total"]
    assert split("plan", path).count("blocks") == 2 and report["context"]["kv_cache"] == "q8_0"
    assert "q8_0 KV cache" in split("bench", "pp", "-m", path, "--len", "40", "-ub", "16", "-r", "1")
    model = json.loads(split("bench", "tg", "-m", path, "-d", "4", "-n", "3", "-r", "1", "--json"))["model"]
    assert (model["devices"], model["kv_cache"]) == ([str(device)] * 2, "q8_0")


def test_tg(run, qwen):
    options = "bench", "tg", "-m", qwen, "-d", "4", "-n", "7", "-r", "1", "--draft-length", "2"
    results = json.loads(run(*options, "-b", "2", "--acceptance", "0", "1", "head", "--json")[1])["results"]
    assert [(each["mtp"], each["acceptance"]) for each in results] == [
        (False, None),
        (True, 0),
        (True, 1),
        (True, None),
    ]
    assert [(each["drafts_made"], each["drafts_accepted"]) for each in results[:3]] == [(0, 0), (24, 0), (8, 8)]
    assert "replaced by the known continuation" in run(*options, "--acceptance", "0.5")[1]


def test_tg_gives_no_speed_if_drafts_change_the_reply(run, qwen):
    def negate_later_rows(call, args):
        args["target_logits"][:, 1:].neg_()
        return call(args)

    with wrapping_op("verify_drafts", negate_later_rows):
        status, out, err = run(
            "bench", "tg", "-m", qwen, "-d", "4", "-n", "7", "--acceptance", "1", "--draft-length", "2"
        )
    assert (status, out) == (1, "")
    assert "with MTP gave other tokens" in err


def test_a_missing_file(run, tmp_path):
    status, _, err = run("generate", str(tmp_path / "absent.gguf"), "-p", "hi")
    assert status == 1
    assert "absent.gguf" in err


def test_pp_json(run, path):
    status, out, _ = run(
        "bench", "pp", "-m", path, "--len", "100,300", "200", "-ub", "200", "-r", "2", "--stream-k", "off", "--json"
    )
    report = json.loads(out)
    assert (status, report["format"], report["stream_k"], report["model"]["layers"]) == (0, 1, "off", 6)
    assert {check["kind"] for check in report["checks"]} == {"Mamba", "Attention", "Mixture"}
    assert min(check["tokens"] for check in report["checks"]) >= 300
    assert [(each["length"], each["micro_batch"]) for each in report["results"]] == [(100, 100), (300, 200), (200, 200)]
    for each in report["results"]:
        first, second = (each["length"] / seconds for seconds in each["seconds"])
        assert each["tokens_per_second"]["mean"] == pytest.approx((first + second) / 2)


@pytest.mark.parametrize(("tokens", "factor"), [(slice(None), 1.4), (299, 0), (299, torch.nan)])
@pytest.mark.parametrize(("op", "kind"), [("ssd_scan", "Mamba"), ("moe_block", "Mixture"), ("attention", "Attention")])
def test_a_planted_fault_stops_pp(run, path, op, kind, tokens, factor):
    def wrong(call, args):
        result = call(args)
        out = (result[0] if isinstance(result, tuple) else result).view(320, -1)
        out[tokens, : out.shape[1] // 4] *= factor
        return result

    with wrapping_op(op, wrong):
        status, out, err = run("bench", "pp", "-m", path, "--len", "320")
    assert (status, out) == (1, "")
    assert f"({kind}) fails its check against the reference" in err


def test_the_default_model_loses_layers_until_it_fits(host_memory):
    host_memory(16 << 30)
    file, note = default_model([torch.device("meta")], 16384)
    assert 10 < (layers := file.metadata["nemotron_h_moe.block_count"]) < 26
    assert f"{layers} layers (26 do not fit)" in note


def test_pp_script_in_a_bare_checkout(tmp_path):
    script = Path(__file__).parents[2] / "bench" / "pp.py"
    environment = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "TRITON_INTERPRET")}
    command = [sys.executable, script, "--len", "64", "--device", "cpu", "--profile"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    for words in ("random weights", "PyTorch reference", "pp64", "t/s", "tritonkern::ssd_scan"):
        assert words in done.stdout
    assert "on the CPU" in done.stderr
