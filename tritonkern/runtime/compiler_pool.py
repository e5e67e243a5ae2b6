"""Worker processes that compile kernels into Triton's disk cache.

Threads would not do: Triton holds the GIL for a fifth of a compile or more, and a compiler that crashes or stalls must
be survived. A fork is unsafe in a process with a GPU context. `multiprocessing`'s other start methods import the user's
script again, which runs it if it has no main guard. So each worker is a new Python that runs this module.
"""

import math
import os
import pickle
import subprocess
import sys
import time
import weakref
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple, Self

from tritonkern.runtime.internals import CompileJob, pickle_job, run_compiler

MAX_WORKERS = 32  # each imports torch, which takes some hundreds of MB
# For each job a worker answers STARTED, once it has imported the kernel, and then COMPILED. Or it exits.
STARTED, COMPILED = b"started", b"compiled"


def worker_limit() -> int:
    return min(len(os.sched_getaffinity(0)), MAX_WORKERS)


class CompileOutcome(NamedTuple):
    key: Any
    compiled: bool


@dataclass
class _Assignment:
    key: Hashable
    deadline: float | None = None  # None until the worker has answered STARTED


class CompilerPool:
    """Workers start when there is work for them, and are reused until the pool is closed or dropped."""

    def __init__(self) -> None:
        self._workers: dict[Connection, subprocess.Popen[bytes]] = {}
        weakref.finalize(self, _stop_all, self._workers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _stop_all(self._workers)

    def compile(self, jobs: Mapping[Any, CompileJob], seconds: float = math.inf) -> Iterator[CompileOutcome]:
        """Yields each job's key as it ends. It has not compiled if it raised, crashed or took more than `seconds`.

        Raises OSError if a worker cannot be started, or cannot import the kernel.
        """
        waiting, busy = deque(jobs), dict[Connection, _Assignment]()
        try:
            while waiting or busy:
                while waiting and len(busy) < worker_limit():
                    worker = next((each for each in self._workers if each not in busy), None) or self._start()
                    busy[worker] = _Assignment(waiting.popleft())
                    worker.send_bytes(pickle_job(jobs[busy[worker].key]))
                ready = wait(list(busy), timeout=0.5)
                for worker, task in list(busy.items()):
                    answer = _receive(worker) if worker in ready else None
                    if task.deadline is None:
                        if answer == STARTED:
                            task.deadline = time.monotonic() + seconds
                        elif answer is not None:
                            cause = answer.decode() or f"{sys.executable} exited"
                            raise ChildProcessError(f"a compiler process did not start: {cause}")
                    elif answer is not None or time.monotonic() > task.deadline:
                        if answer != COMPILED:
                            _stop(self._workers, worker)
                        yield CompileOutcome(busy.pop(worker).key, answer == COMPILED)
        finally:
            for worker in busy:
                _stop(self._workers, worker)

    def _start(self) -> Connection:
        ours, theirs = Pipe()
        # With -P and this path, the worker imports what this process does, and nothing else from the current folder.
        path = os.pathsep.join(os.path.abspath(each) for each in sys.path)
        with theirs:
            self._workers[ours] = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,  # a failed compile prints the whole module
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        return ours


def _receive(connection: Connection) -> bytes:
    """Empty if the other process has gone."""
    with suppress(EOFError, ConnectionError):
        return connection.recv_bytes()
    return b""


def _stop(workers: dict[Connection, subprocess.Popen[bytes]], worker: Connection) -> None:
    if process := workers.pop(worker, None):
        process.kill()
        process.wait()
        worker.close()


def _stop_all(workers: dict[Connection, subprocess.Popen[bytes]]) -> None:
    for process in workers.values():
        process.kill()  # first all of them, so that they exit side by side
    for worker in list(workers):
        _stop(workers, worker)


def _serve(parent: Connection) -> None:
    while message := _receive(parent):
        try:
            job = pickle.loads(message)
        except Exception as error:
            parent.send_bytes(repr(error).encode())
            return
        parent.send_bytes(STARTED)
        run_compiler(job)
        parent.send_bytes(COMPILED)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
