"""`tritonkern serve`'s command line, and the server on the real engine."""

import socket
import sys

import pytest

from tests.models import smallest_qwen
from tests.server.serving import HELLO, serving
from tritonkern.model.loading import load
from tritonkern.synthetic.model import write_gguf
from tritonkern.tools import serve
from tritonkern.tools.cli import main

pytestmark = pytest.mark.usefixtures("references")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    write_gguf(smallest_qwen(), path := tmp_path_factory.mktemp("serve") / "model.gguf")
    return path


@pytest.fixture
def run(path, capsys, monkeypatch):
    """None of these commands may get as far as loading."""
    monkeypatch.setattr(serve, "load", None)
    monkeypatch.setattr(serve.signal, "signal", lambda *_: None)
    for name in serve.KEY_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    return lambda *flags: (main(["serve", str(path), "--device", "cpu", *map(str, flags)]), *capsys.readouterr())


def test_print_plan_needs_no_extra_and_shows_no_key(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert run() == (1, "", "tritonkern: serve needs its extra: pip install 'tritonkern[serve]'\n")
    monkeypatch.setenv("LLAMA_API_KEY", "hush")
    status, out, _ = run("--print-plan", "-np", 3, "-c", 512, "--cache-ram", 0)
    assert status == 0 and "hush" not in out
    assert all(words in out for words in ("512 tokens", "batch 3", "prefix cache 0", "port 8080, with a key"))


def test_a_slip_is_one_line_before_the_load(run, tmp_path):
    (empty := tmp_path / "keys").write_text("# none\n")
    (broken := tmp_path / "template").write_text("{% if")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, message in (
            (("--api-key-file", empty), "holds no key"),
            (("--api-key", ""), "holds no key"),
            (("--top-p", 2), "top_p"),
            (("--chat-template-file", broken, "--print-plan"), "does not compile"),
            (("--port", taken.getsockname()[1]), "cannot listen"),
        ):
            status, _, error = run(*flags)
            assert (status, error.count("\n")) == (1, 1) and message in error


def test_answers_are_the_models_own(path):
    model = load(path, "cpu", context=256, batch=2)
    expected = model.generate(HELLO, 4, stop_tokens=())
    prompt = model.tokenizer.encode_chat(HELLO)
    scores = model.logits(prompt).log_softmax(-1)[range(len(prompt) - 1), prompt[1:]].tolist()
    with serving(model, defaults={"temperature": 0}) as caller:
        answer = caller.post("/v1/chat/completions", messages=HELLO, max_tokens=4, ignore_eos=True)
        assert answer["choices"][0]["message"]["content"] == expected.text
        later = caller.post("/completion", prompt=prompt + expected.tokens + [1, 2], n_predict=1)
        assert later["timings"]["cache_n"] >= len(prompt)
        (choice,) = caller.post("/v1/completions", prompt=prompt, echo=True, logprobs=0, max_tokens=0)["choices"]
        assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(scores, abs=1e-3)
