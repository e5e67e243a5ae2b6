"""Runs one job in a process of its own: claim, ready, report."""

import json
import os
import pkgutil
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import NoReturn

from bench.protocol import machine, writing
from bench.protocol.engine import Engine
from bench.protocol.jobs import EXIT_CODES, JobReport, Reply, Run, SessionJob, Status
from bench.protocol.workload import FrozenCase, read_manifest, verify

ENGINES = {
    "tritonkern": "bench.protocol.torch_engines:Tritonkern",
    "llama.cpp": "bench.peers.llama_server:LlamaServer",
    "transformers": "bench.peers.stock_transformers:StockTransformers",
}


class OutOfTime(BaseException):
    """Not an Exception, so that no library swallows it."""


def _write_once(path: Path, text: str) -> None:
    writing.write_text(path, writing.NEW_FILE, text)


def _request(engine: Engine, job: SessionJob, case: FrozenCase, length: int, count: int, may_stop: bool) -> Reply:
    prompt, stop_tokens = case.tokens[:length], case.stop_tokens if may_stop else []
    if job.settings.adapter == "stock":
        return engine.stock(prompt, count, stop_tokens)
    return engine.controlled(prompt, count, stop_tokens, case.tokens[length:] if job.mode == "fixed" else ())


def _measure(engine: Engine, case: FrozenCase, report: JobReport, idle_bytes: int | None) -> None:
    job, schedule = report.job, report.job.schedule()
    for index, (phase, loads) in enumerate(schedule):
        load_seconds = priming_seconds = None
        if loads:
            began = time.perf_counter()
            engine.load()
            load_seconds = time.perf_counter() - began
        if job.mode != "pair":
            began = time.perf_counter()
            _request(engine, job, case, min(job.policy.priming_tokens, job.length), 2, may_stop=False)
            priming_seconds = time.perf_counter() - began
        reply = _request(engine, job, case, job.length, job.new_tokens, may_stop=job.mode in ("generate", "pair"))
        if job.mode == "prefill":
            reply.tokens_per_second = job.length / reply.first_token_seconds
        report.runs.append(Run(**dict(reply), phase=phase, load_seconds=load_seconds, priming_seconds=priming_seconds))
        if index + 1 == len(schedule) or schedule[index + 1][1]:
            # torch and ggml keep their scratch space, so one reading before unloading sees it and disturbs no run.
            if idle_bytes is not None and (used := machine.used_device_bytes()) is not None:
                peak = used - idle_bytes + engine.released_bytes()
                report.peak_device_bytes = max(peak, report.peak_device_bytes or 0)
            engine.unload()
    report.peak_host_bytes = machine.peak_host_bytes()


def _work(folder: Path, report: JobReport) -> None:
    job = report.job
    job.check_environment(os.environ)
    idle_bytes, report.system = machine.used_device_bytes(), machine.describe()
    engine: Engine = pkgutil.resolve_name(ENGINES[job.settings.kind])(job)
    report.system |= engine.describe()
    case = read_manifest(Path(job.manifest), job.manifest_sha256).models[job.model].cases[job.case]
    for path, pinned in job.files.items():
        verify(Path(path), pinned)
    _write_once(folder / "ready", "")
    try:
        _measure(engine, case, report, idle_bytes)
    finally:
        engine.unload()


def main() -> None:
    """The arguments are the job's folder, and its deadline on the monotonic clock."""
    folder, deadline = Path(sys.argv[1]), float(sys.argv[2])
    _write_once(folder / "claim", f"{os.getpid()}\n")
    report = JobReport(format=1, job=SessionJob.read(folder / "job.json", json.loads), status="ok")
    last_word = threading.Lock()

    def finish(status: Status, error: str | None) -> NoReturn:
        with last_word:
            report.status, report.error = status, error
            _write_once(folder / "report.json", report.model_dump_json())
            os._exit(EXIT_CODES[status])  # an orderly exit can hang in a driver

    def interrupt(*_: object) -> NoReturn:
        raise OutOfTime

    # The alarm cannot interrupt native code, such as a wait for a hung GPU. A thread can still end the process.
    left = max(deadline - time.monotonic(), 1e-3)
    threading.Timer(left + report.job.policy.grace_seconds, finish, ("timeout", "stuck past its grace period")).start()
    signal.signal(signal.SIGALRM, interrupt)
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, left)
            _work(folder, report)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except OutOfTime:
        finish("timeout", f"its time ran out after {len(report.runs)} runs")
    except BaseException as error:
        traceback.print_exc()
        finish("failed", f"{type(error).__name__}: {error}")
    finish("ok", None)
