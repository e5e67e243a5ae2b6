"""Measure whole models beside their peers, as a spec says. docs/protocol.md describes the protocol."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from bench.protocol import ROOT, display, writing
from bench.protocol.jobs import EXIT_CODES, FROM_SPEC_ONLY, JobReport, SessionJob, plan
from bench.protocol.spec import read_spec
from bench.protocol.summary import SESSION, JobResult, Session, check_summary, write_summary
from bench.protocol.workload import freeze, locate, pin_files, read_manifest

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _say(text: object) -> None:
    with suppress(OSError):  # the terminal may have gone, and the results must still be written
        print(display.one_line(text), file=sys.stderr)


def _run_worker(job: SessionJob, folder: Path, spec_folder: Path, deadline: float) -> int | None:
    """The worker's exit status, or None if it had to be killed. Nothing that it started outlives this call."""
    folder.mkdir()
    writing.write_text(folder / "job.json", writing.NEW_FILE, job.model_dump_json(indent=1))
    variables = {name: value for name, value in os.environ.items() if not name.startswith(FROM_SPEC_ONLY)}
    # Relative paths in a spec start at its folder, so the worker runs there, but imports nothing from it.
    start = f"import sys; sys.path.insert(0, {str(ROOT)!r}); from bench.protocol.worker import main; main()"
    with (folder / "log.txt").open("x") as log:
        worker = subprocess.Popen(
            [sys.executable, "-uP", "-c", start, str(folder), repr(deadline)],
            cwd=spec_folder,
            env=variables | job.environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        return worker.wait(deadline + 2 * job.policy.grace_seconds - time.monotonic())
    except subprocess.TimeoutExpired:
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver cannot die
            worker.wait(job.policy.grace_seconds)


def _judge(job: SessionJob, folder: Path, code: int | None) -> JobResult:
    stage = next((f"after its {name}" for name in ("ready", "claim") if (folder / name).exists()), "before its claim")
    if code is None:
        return JobResult(job, "timeout", f"killed {stage} mark, since it outlived its watchdog")
    if code not in EXIT_CODES.values():
        how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit status {code}"
        return JobResult(job, "crashed", f"{how} {stage} mark", code)
    if not (folder / "report.json").exists():
        return JobResult(job, "dead", f"exit status {code} {stage} mark, with no report", code)
    try:
        report = JobReport.read(folder / "report.json", json.loads)
        report.check(job, code)
        if report.status == "ok" and not (folder / "ready").exists():
            raise ValueError("the worker reported without being ready")
    except ValueError as error:
        return JobResult(job, "invalid-report", str(error), code)
    return JobResult(job, report.status, report.error, code, report)


def _prepare(session: Session, spec_path: Path, out: Path, scratch: Path) -> float:
    """Check everything that can be checked before a job starts. Returns the session's deadline."""
    began, spec, folder = time.monotonic(), read_spec(spec_path), spec_path.parent
    if not spec.manifest_sha256:
        raise ValueError(f"the workload is not frozen; run: python bench/session.py {spec_path} --freeze")
    manifest = read_manifest(locate(folder, spec.manifest), spec.manifest_sha256)
    jobs, session.spec = plan(spec, manifest, folder), spec
    check_summary(jobs, out)
    session.results = [JobResult(job, "not-started", "the session ended before it") for job in jobs]
    for name in dict.fromkeys(job.model for job in jobs):
        _say(f"Pinning {name}")
        session.files[name] = pin_files(name, spec.models[name], manifest.models[name], folder, scratch)
    for job in jobs:
        job.files = session.files[job.model]
    return began + spec.policy.session_seconds


def _run_jobs(session: Session, spec_folder: Path, out: Path, deadline: float) -> None:
    for index, job in enumerate(result.job for result in session.results):
        if (now := time.monotonic()) >= deadline:
            session.results[index].cause = "the session's time budget was spent"
            continue
        folder = out / "jobs" / job.name
        session.results[index] = JobResult(job, "dead", "the session ended while it ran")
        session.write(out)
        code = _run_worker(job, folder, spec_folder, min(now + job.policy.cell_seconds, deadline))
        result = session.results[index] = _judge(job, folder, code)
        cell = f"{job.model}, {job.case}, {job.length} tokens"
        _say(f"{job.name} ({cell}): {result.outcome}{f': {result.cause}' if result.cause else ''}")


def _interrupt(*_: object) -> None:
    _ignore_signals()
    raise KeyboardInterrupt


def _ignore_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def run_session(spec_path: Path, out: Path) -> int:
    writing.check_output(out / "session.json", SESSION)
    try:
        (out / "jobs").mkdir(parents=True)
    except FileExistsError:
        raise ValueError(f"{out} already holds a session, which is never overwritten; choose another --out") from None
    session = Session()
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _interrupt)
    with tempfile.TemporaryDirectory(prefix="tritonkern-") as scratch:
        try:
            deadline = _prepare(session, spec_path, out, Path(scratch))
            session.status = "running"
            _run_jobs(session, spec_path.parent, out, deadline)
            session.status = "ok" if all(result.outcome == "ok" for result in session.results) else "incomplete"
        except KeyboardInterrupt:
            session.status = "interrupted"
        except (ValueError, OSError) as error:
            session.status, session.error = "incomplete" if session.status == "running" else "bad-spec", str(error)
            _say(f"session.py: {error}")
        _ignore_signals()
        record = session.write(out)
    with suppress(OSError):
        (out / "jobs").rmdir()  # if no job started, the folder may be used again
    if session.status == "bad-spec":
        return 1
    try:
        print(write_summary(record, out))
    except (ValueError, OSError, ImportError) as error:
        _say(f"session.py: session.json is written, but the summary is incomplete: {error}")
        return 2
    return 0 if session.status == "ok" else 2


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 if every job is ok, 1 if a bad spec kept all from starting, and 2 otherwise."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec", type=Path, metavar="SPEC.toml")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--out", type=Path, metavar="DIR", help="run the jobs, and write the results here")
    action.add_argument("--freeze", action="store_true", help="write the workload manifest, and pin it in the spec")
    options = parser.parse_args(arguments)
    try:
        if options.out:
            return run_session(options.spec.absolute(), options.out.absolute())
        _say(f"Wrote {freeze(options.spec)}, and pinned it in {options.spec}")
    except (ValueError, OSError, ImportError) as error:
        _say(f"session.py: {error}")
        return 1
    return 0
