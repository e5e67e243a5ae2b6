"""What users type and pipe in, and what their terminal is sent."""

import io
import math
import os
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import pytest

from tests.families import family_model
from tests.models import resized
from tests.scripted import scripted_model, vocabulary
from tritonkern.runtime.errors import DeviceError
from tritonkern.sampling import Sampling
from tritonkern.synthetic.model import write_gguf
from tritonkern.tools import chat, generate
from tritonkern.tools.cli import main, run_program
from tritonkern.tools.prompts import read_prompt
from tritonkern.validation.check.report import PASS, Report, Result

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def file():
    return resized("llama-tiny", pattern="*", ffn=64)


@pytest.fixture(scope="module")
def path(file, tmp_path_factory):
    write_gguf(file, path := tmp_path_factory.mktemp("models") / "a|<b>\x1b\n.gguf")
    return path


@pytest.fixture
def run(references, monkeypatch, capsys):
    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "ascii", newline="\n"))
        return main([*map(str, arguments), "--device", "cpu"]), *capsys.readouterr()

    return run


@pytest.mark.parametrize("text", ["é\nb", "é\nb\n", "\ufeffé\r\nb\r\n", "é\rb\r", "é\nb \n\n"])
def test_a_prompt_file_as_editors_save_it(tmp_path, text):
    (tmp_path / "prompt").write_bytes(text.encode())
    assert read_prompt(str(tmp_path / "prompt")) == "é\nb"


def test_a_raw_prompt_keeps_its_white_space(tmp_path):
    (tmp_path / "prompt").write_bytes(b" a \r\n\r\n")
    assert read_prompt(str(tmp_path / "prompt"), raw=True) == " a \n"


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("command", ["generate", "chat"])
def test_another_encoding_is_named(run, path, command, encoding):
    status, out, err = run(command, path, stdin=("hi\n" if "16" in encoding else "é\n").encode(encoding))
    assert (status, out, err) == (1, "", "tritonkern: standard input is not UTF-8 text; save it as UTF-8\n")


def test_every_way_to_give_a_prompt(run, path, tmp_path):
    (tmp_path / "prompt").write_bytes(text := "\ufeffhé\r\n".encode())
    reply = run("generate", path, "-p", "hé", "-n", 3)[1]
    for source in ["-f", tmp_path / "prompt"], ["-f", "-"], []:
        status, out, err = run("generate", path, *source, "-n", 3, stdin=text)
        assert (status, out) == (0, reply) and " 21 prompt tokens" in err
    assert run("chat", path, "-n", 3, stdin=text + b"/exit\r\nunread\r\n")[:2] == (0, reply)
    assert run("chat", path, stdin=b"\xef\xbb\xbf/exit\r\n") == (0, "", "")
    assert "standard input is empty" in run("generate", path)[2]


def test_llama_cpp_flags(run, path):
    status, out, err = run("generate", "-m", path, "-c", 8, "-n", -1, "-ngl", 99, "-s", -1, "-no-cnv", "-p", "hi")
    assert status == 0 and "2 prompt tokens" in err and "stopped at the end of the context" in err
    assert out == run("generate", "-p", "hi", "--raw", path, "-c", 0, "-n", 7, "--temp", 0)[1]
    for wrong in [], [path, "-m", path], ["-m", path, path], [path, "-ngl", 20], [path, "-n", -3]:
        with pytest.raises(SystemExit, match="2"):
            run("generate", *wrong, "-p", "hi")


@pytest.mark.parametrize(
    ("keys", "messages"),
    [
        (b"one\r\r/exit\rthree\r\x04", ["one\n\n/exit\nthree"]),
        (b"\x1b[200~one\rtwo\r\x1b[201~three\r\x04", ["one\ntwo\nthree"]),
    ],
    ids=["plain", "bracketed"],
)
def test_a_paste_is_one_message(keys, messages):
    if b"\x1b" in keys and "GNU" not in pytest.importorskip("readline").__doc__:
        pytest.skip("libedit does not ask for brackets")
    script = "import runpy, sys; print(list(runpy.run_path(sys.argv[1])['typed_messages']()), file=sys.stderr)"
    screen, terminal = os.openpty()
    with open(screen, "r+b", 0) as user, open(terminal, "r+b", 0):
        command = [sys.executable, "-Ic", script, ROOT / "tritonkern/tools/prompts.py"]
        chat = subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=subprocess.PIPE, env={"TERM": "xterm"})
        while user.read(1) != b">":
            pass
        user.write(keys)
        assert chat.communicate()[1].decode() == f"{messages}\n"


def test_a_terminal_gets_controls_spelled_out_and_a_pipe_the_exact_reply(run, file, tmp_path, monkeypatch):
    words = file.metadata["tokenizer.ggml.tokens"]
    escaping = [*words[:258], *(f"\u011b{word}" for word in words[258:-1]), words[-1]]  # byte 27, as GPT-2 spells it
    write_gguf(replace(file, metadata=file.metadata | {"tokenizer.ggml.tokens": escaping}), tmp_path / "escaping.gguf")
    arguments = "generate", tmp_path / "escaping.gguf", "-p", "hi", "-n", 6
    assert (count := run(*arguments)[1].count("\x1b")) > 0
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    shown = run(*arguments)[1]
    assert (shown.count("\x1b"), shown.count(r"\x1b")) == (0, count)


def test_a_models_name_stays_text(run, path):
    assert r"a|<b>\x1b .gguf (llama" in run("plan", path)[1]
    assert r"| a\|\<b>\\x1b .gguf, 1 layers |" in run("bench", "tg", "-m", path, "-d", 2, "-n", 2)[1]
    text = Report({"model": path.name}, {"<gpu>": [Result("a|b", PASS, note="<c>\x1b")]}).markdown()
    assert all(part in text for part in (r"model: a\|\<b>\\x1b .gguf", r"**\<gpu>**", r"| a\|b ", r"| \<c>\\x1b |"))


def warn_and_fail(arguments):
    warnings.warn("first\nsecond", stacklevel=1)
    raise DeviceError("a\x1b[2J\nb")


def test_a_warning_and_an_error_are_one_line_each(capsys):
    assert run_program("name", f"{__name__}:warn_and_fail", []) == 1
    assert capsys.readouterr().err == "name: warning: first second\nname: a\\x1b[2J b\n"


@pytest.fixture
def scripted(monkeypatch):
    """Makes `generate` and `chat` load a scripted model."""

    def use(model):
        for command in generate, chat:
            monkeypatch.setattr(command, "load", lambda **_: model)
        return model.engine.added

    return use


def test_chat_samples_as_the_file_recommends_unless_a_flag_says_otherwise(run, scripted):
    keys = {"general.sampling.temp": 0.5, "general.sampling.top_k": 20, "general.sampling.penalty_repeat": 1.25}
    requests = scripted(scripted_model("a", vocabulary() | keys))
    for arguments in ["chat"], ["chat", "--temp", 0, "--repeat-penalty", 1], ["generate"]:
        assert run(*arguments, "model.gguf", stdin=b"hi\n")[:2] == (0, "a\n")
    expected = [Sampling(0.5, 20, repetition_penalty=1.25), Sampling(0, 20), Sampling()]
    assert [request.sampling.row() for request in requests] == [each.row() for each in expected]


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_the_flags_of_the_controls(run, scripted, tmp_path, command):
    def reply(*flags):
        return run(command, "model.gguf", *flags, stdin=b"hi\n")

    requests = scripted(model := family_model("[1]x;y", thinking="prompt opens"))
    assert reply("-r", ";", "--stop", "z", "-l", "7+1.5", "-l", "8-inf", "--presence-penalty", 2)[1] == "[1]x\n"
    assert requests[0].sampling.row() == Sampling(presence_penalty=2).row()
    assert requests[0].sampling.logit_bias == {7: 1.5, 8: -math.inf}
    (schema := tmp_path / "schema").write_bytes(b'\xef\xbb\xbf{"type": "array"}\r\n')
    (grammar := tmp_path / "grammar").write_bytes(b'root ::= "[" n "]"\r\nn ::= [0-9]\r\n')
    for flags in ["-j", "{}"], ["-jf", schema], ["--grammar", 'start: "[1]"'], ["--grammar-file", grammar]:
        assert reply("--reasoning", "off", *flags)[1] == "[1]\n"
    assert " 9 tokens" in reply("--chat-template-kwargs", '{"enable_thinking": false}', "--ignore-eos", "-n", 9)[2]
    assert model.tokenizer.decode(requests[-1].prompt).endswith("</think>\n\n")
    assert "--json-schema is not JSON" in reply("-j", "{")[2]
