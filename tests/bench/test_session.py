"""Whole sessions, with real launchers and workers, against a fake llama-server."""

import json
import signal

import pytest

from tests.bench.sessions import Bench, grid, has_ended, runtime, wait_until

NO_TORCH = "sys.modules['torch'] = None"
TAMPER = """leave = os._exit
def tamper(code):
    report = pathlib.Path(sys.argv[1], "report.json")
    report.write_text({})
    leave(code)
os._exit = tamper"""
# Budgets are long, so that no busy machine spends them. Instead the clock jumps by 1000 s as the first job starts.
LATE = """import time
now = time.monotonic
time.monotonic = lambda: now() + 1000 * any(pathlib.Path({out!r}).glob("jobs/*"))
"""
BLOCK_ALARM = "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])\n"
# The alarm is held back until the server hangs.
ALARM_IN_REQUEST = BLOCK_ALARM + (
    "signal.signal(signal.SIGUSR1, lambda *_: signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM]))"
)


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def test_the_policy_is_followed_and_phases_are_summarised_apart(bench):
    bench.hooked("no-torch", NO_TORCH)
    assert bench.run(PYTHONPATH=str(bench.folder / "no-torch"), GGML_CUDA_FORCE_MMQ="1", TRITON_INTERPRET="1") == 0
    (start,) = bench.served("pid")
    assert start["host"] == "127.0.0.1" and has_ended(start["pid"])
    assert start["variables"]["TRITON_INTERPRET"] == "0" and "GGML_CUDA_FORCE_MMQ" not in start["variables"]
    assert [request["prompt"] for request in bench.served("prompt")] == [[1, 2], [1, 2, 3, 4, 5, 6]] * 7

    measured, first = bench.session["cells"]
    assert (first["phase"], first["runs"], first["tokens_per_second"]["median"]) == ("first", 1, 6 / 0.02)
    assert first["load_seconds"]["samples"] == 1 and measured["load_seconds"] is None
    # Requests 8, 10, 12 and 14 are the measured ones.
    quantiles = [measured["first_token_seconds"][key] for key in ("p10", "median", "p90")]
    assert quantiles == pytest.approx([0.086, 0.11, 0.134])
    system = bench.report(0)["system"]
    assert system["cards"] == ["ROCm0: Fake card"] and system["versions"] == {"llama.cpp": "7 (fake)"}
    assert "110.0 (86.0 to 134.0)" in (bench.out / "summary.md").read_text()
    assert "<svg" in (bench.out / "toy-prefill.svg").read_text()

    before = {path: path.read_bytes() for path in bench.out.rglob("*.json")}
    assert bench.run() == 1 and "already holds a session" in bench.stderr
    assert before == {path: path.read_bytes() for path in bench.out.rglob("*.json")}


def test_modes_and_reloading(bench):
    bench.edit("warm_ups = 2\nmeasured = 4\nreload = false", "warm_ups = 0\nmeasured = 2\nreload = true")
    bench.edit("first_requests = 1", "first_requests = 0")
    bench.use(
        runtime("ours", "controlled"),
        grid("generate", ["stock", "ours"], new_tokens=5),
        grid("fixed", ["ours"], length=4, new_tokens=3),
    )
    assert bench.run() == 0
    assert len(bench.served("pid")) == 6
    for index in (0, 1):
        run = bench.report(index)["runs"][-1]
        assert (run["tokens"], run["finish_reason"]) == ([7, 8], "stop")
    stock, controlled, fixed = bench.session["cells"]
    assert (stock["adapter"], stock["tokens_per_second"]["median"], stock["step_seconds"]) == ("stock", 50, None)
    assert controlled["tokens_per_second"]["median"] == pytest.approx(2 / (0.04 + 0.05))
    assert fixed["load_seconds"]["samples"] == 2 and fixed["step_seconds"]["samples"] == 4
    assert bench.report(2)["runs"][0]["step_seconds"] == [0.04, 0.05]
    assert bench.served("prompt")[-1]["prompt"] == [1, 2, 3, 4, 5, 6]


def test_pairs_are_compared_but_not_primed_or_timed(bench):
    others = {"same": None, "other": "diverge", "broken": "error"}
    bench.use(*(runtime(name, fault=fault) + grid("pair", ["stock", name], 3, 4) for name, fault in others.items()))
    assert bench.run() == 2
    assert [request["prompt"] for request in bench.served("prompt")] == [[1, 2, 3]] * 6
    assert [(pair["common_prefix"], pair["identical"]) for pair in bench.session["pairs"]] == [(4, True), (1, False)]
    assert bench.session["cells"] == []


def test_every_way_to_end_is_told_apart_and_the_session_goes_on(bench):
    wrong_length = """report.read_text().replace('"length":6', '"length":5')"""
    cases = {
        "error": (runtime("error", fault="error"), "failed", 1, "answered 500"),
        "no-load": (runtime("no-load", fault="no-load"), "failed", 1, "exited with 5 while loading"),
        "cache": (runtime("cache", fault="cache"), "failed", 1, "read 1 prompt tokens instead of 2"),
        "no-stop": (runtime("no-stop", fault="no-stop"), "failed", 1, "not the manifest's"),
        "absent": (runtime("absent").replace("./server", "./absent"), "failed", 1, "./absent"),
        "tf32": (bench.hooked("tf32", "os.environ['HIPBLASLT_ALLOW_TF32'] = '1'"), "failed", 1, "ALLOW_TF32 is '1'"),
        "signal": (runtime("signal", fault="kill-worker"), "crashed", -9, "signal 9 (Killed) after its ready"),
        "status": (bench.hooked("status", "os._exit(7)"), "crashed", 7, "exit status 7 before its claim"),
        "silent": (bench.hooked("silent", "os._exit(0)"), "dead", 0, "no report"),
        "cut": (bench.hooked("cut", TAMPER.format("'{'")), "invalid-report", 0, "report.json"),
        "other": (bench.hooked("other", TAMPER.format(wrong_length)), "invalid-report", 0, "another job: length"),
        "model": (bench.hooked("model", "open('toy.gguf', 'a').write('!')"), "failed", 1, "toy.gguf has SHA-256"),
        "ids": (bench.hooked("ids", "open('manifest.json', 'a').write(' ')"), "failed", 1, "manifest.json has SHA"),
    }
    bench.use(*(case[0] for case in cases.values()), grid("generate", list(cases), new_tokens=5))
    assert bench.run() == 2
    assert bench.outcomes == [case[1:3] for case in cases.values()]
    for excluded, case in zip(bench.session["excluded"], cases.values(), strict=True):
        assert case[3] in excluded["cause"]
    assert (bench.session["status"], bench.session["cells"]) == ("incomplete", [])
    assert (bench.out / "jobs/010-generate-cut/report.json").read_text() == "{"
    assert not (bench.out / "jobs/012-generate-model/ready").exists()
    assert "out of \\| memory" in (bench.out / "summary.md").read_text()
    wait_until(lambda: all(has_ended(start["pid"]) for start in bench.served("pid")))


@pytest.mark.parametrize(
    ("hook", "fault", "cell", "grace", "code", "cause"),
    [
        (LATE + ALARM_IN_REQUEST, "hang-and-signal", 600, 600, 3, "its time ran out"),
        (LATE + BLOCK_ALARM, "hang", 600, 0.1, 3, "stuck past its grace period"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "hang", 0.1, 0.1, None, "outlived its watchdog"),
    ],
    ids=["alarm", "watchdog", "launcher"],
)
def test_timeouts(bench, hook, fault, cell, grace, code, cause):
    bench.edit("cell_seconds = 60", f"cell_seconds = {cell}")
    bench.edit("grace_seconds = 5", f"grace_seconds = {grace}")
    bench.use(bench.hooked("slow", hook.format(out=str(bench.out)), fault), grid("prefill", ["slow"]))
    assert bench.run() == 2
    assert bench.outcomes == [("timeout", code)] and cause in bench.session["excluded"][0]["cause"]
    wait_until(lambda: all(has_ended(start["pid"]) for start in bench.served("pid")))


def test_the_session_budget_ends_one_job_and_starts_no_more(bench):
    bench.edit("cell_seconds = 60", "cell_seconds = 5000")
    bench.edit("grace_seconds = 5", "grace_seconds = 600")
    late = LATE.format(out=str(bench.out))
    bench.hooked("launcher", late)
    bench.use(bench.hooked("slow", late + ALARM_IN_REQUEST, "hang-and-signal"), grid("prefill", ["slow", "stock"]))
    assert bench.run(PYTHONPATH=str(bench.folder / "launcher")) == 2
    assert bench.outcomes == [("timeout", 3), ("not-started", None)]
    assert "budget was spent" in bench.session["excluded"][1]["cause"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_session_keeps_its_results_and_leaves_nothing_running(bench, number):
    bench.use(runtime("slow", fault="hang"), grid("pair", ["stock", "slow"], 3, 4), grid("prefill", ["stock"]))
    # A shell starts its background jobs with SIGINT ignored, and children inherit that.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    launcher = bench.start()
    signal.signal(signal.SIGINT, previous)
    wait_until(lambda: len(bench.served("prompt")) == 2)
    assert json.loads((bench.out / "session.json").read_text())["status"] == "running"
    launcher.send_signal(number)
    assert "Traceback" not in launcher.communicate()[1] and launcher.returncode == 2
    assert bench.session["status"] == "interrupted"
    assert bench.outcomes == [("ok", 0), ("dead", None), ("not-started", None)]
    assert has_ended(int((bench.out / "jobs/002-pair-slow/claim").read_text()))
    wait_until(lambda: all(has_ended(start["pid"]) for start in bench.served("pid")))


@pytest.mark.parametrize("name", ["toy.gguf", "manifest.json", "spec.toml"])
def test_a_bad_spec_starts_nothing_and_leaves_the_folder_usable(bench, name):
    with (bench.folder / name).open("a") as file:
        file.write("!")
    assert bench.run() == 1
    assert name in bench.stderr.splitlines()[-1] and name in bench.session["error"]
    assert bench.session["status"] == "bad-spec" and [path.name for path in bench.out.iterdir()] == ["session.json"]
    assert not bench.served("pid")


@pytest.mark.parametrize("name", ["session.json", "summary.md", "toy-prefill.svg"])
def test_another_file_in_the_folder_is_kept_and_nothing_starts(bench, name):
    bench.out.mkdir()
    (bench.out / name).write_text('{"mine": 1}')
    assert bench.run() == 1 and f"{name}: it is no" in bench.stderr
    assert (bench.out / name).read_text() == '{"mine": 1}' and not bench.served("pid")
