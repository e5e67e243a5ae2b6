"""The load generator, on a scripted server and engine."""

import json
import sys

import pytest

from bench.serving import command, workloads
from bench.serving.processes import started
from tests.scripted import scripted_model
from tests.server.serving import serving
from tritonkern.timing.block_check import CheckError

SIZES = """--history 30 3 1 10
--stream-counts 1 3 --streams 4 5 --burst 2 6 3 --agents 2 20 3 4 2 --crowd 30 4 2 2 --repeats 2"""


def model(script=lambda request: [request.prompt[-1]] * request.max_tokens):
    return scripted_model(script)


def rows_of(tmp_path, *arguments):
    command.run([*SIZES.split(), *arguments, "--json", str(tmp_path / "out.json")])
    return json.loads((tmp_path / "out.json").read_text())["rows"]


def test_every_target_gets_the_same_load(tmp_path, monkeypatch):
    direct = model()
    monkeypatch.setattr(command, "load", lambda *_, **__: direct)
    bare = rows_of(tmp_path, "any.gguf", "--targets", "engine")
    with serving(model()) as caller:
        served = rows_of(tmp_path, "--url", caller.url)
    counts = [("streams, 1", 2), ("streams, 3", 6), ("burst", 4), ("agents", 6)]
    counts += [*((f"history, {name}", 2) for name in ("next turn", "after others", "branch")), ("crowd", 42)]
    assert [(row["workload"], row["answered"]) for row in served] == counts
    assert [(row["workload"], row["answered"]) for row in bare] == counts[:-1]
    assert served[-1]["nonsense with a 4xx"] == "6 of 6"

    ours, theirs = (
        sorted(list(each.prompt) for each in engine.added[:20]) for engine in (direct.engine, caller.engine)
    )
    assert ours == theirs
    # An agent's third prompt holds both of its replies.
    for prompt in (longest := [each for each in ours if len(each) == 20 + 3 * 4 + 2 * 2]):
        assert prompt[24:26] == [prompt[23]] * 2 and prompt[30:32] == [prompt[29]] * 2
    assert longest[0][:20] == longest[1][:20] and longest[0] != longest[1]


def test_a_reply_that_fails_is_counted(tmp_path):
    failing = model(lambda request: [1, ValueError("broken")] if len(request.prompt) == 6 else [1] * 9)
    with serving(failing) as caller, pytest.raises(CheckError, match="4 requests"):
        rows_of(tmp_path, "--url", caller.url, "--workloads", "burst")
    (row,) = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert (row["answered"], row["tokens/s"]) == (0, 0) and "broken" in row["faults"][0]


def test_the_figures():
    ask = workloads.Ask([0] * 10, 4)
    answers = [workloads.Answer(ask, 1, 1.5, 3, 4, 5), workloads.Answer(ask, 2, 2.25, 5, 4, 10)]
    row = workloads.summarize([[*answers, workloads.Answer(ask, 1, 9, 4, 3)]])
    assert (row["tokens/s"], row["median first token, ms"], row["cached, %"]) == (2, 375, 75)
    assert (row["requests"], row["answered"], row["faults"]) == (3, 2, ["got 3 of 4 tokens"])


def test_a_server_that_does_not_start_says_why():
    with pytest.raises(OSError, match="exited with 1: no room"), started([sys.executable, "-c", "exit('no room')"], {}):
        pass
