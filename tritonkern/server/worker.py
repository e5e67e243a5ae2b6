"""The engine's thread: it adds, aborts and steps, and does nothing else."""

import faulthandler
import sys
import time
from collections.abc import Callable, Sequence
from queue import SimpleQueue

from tritonkern.engine.engine import Engine
from tritonkern.engine.request import Output, Request

# Arming the watchdog starts a thread, so it is not done for every step.
REARM_SECONDS = 1.0


def exit_after(seconds: float) -> None:
    """Unless this is called again, print every thread's stack and exit with 1. It works while a hang holds the GIL."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__ or sys.stderr)


class Worker:
    """`run` belongs to the thread that loaded the model, whose library handles are warm. The rest is thread-safe."""

    def __init__(self, engine: Engine, step_timeout: float) -> None:
        self._engine, self._step_timeout = engine, step_timeout
        self._inbox = SimpleQueue[tuple[Callable[[Request], None], Sequence[Request]] | None]()
        self.stats, self.steps, self.busy_slots = engine.stats(), 0, 0

    def add(self, requests: Sequence[Request]) -> None:
        self._inbox.put((self._engine.add, requests))

    def abort(self, requests: Sequence[Request]) -> None:
        self._inbox.put((self._engine.abort, requests))

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self, deliver: Callable[[list[Output]], object]) -> None:
        """Hands each step's outputs to `deliver`, until `stop` or an exception."""
        try:
            while self._obey(self._inbox.get()) and self._work(deliver):
                faulthandler.cancel_dump_traceback_later()
        finally:
            faulthandler.cancel_dump_traceback_later()

    def _obey(self, command: tuple[Callable[[Request], None], Sequence[Request]] | None) -> bool:
        if command:
            for request in command[1]:
                command[0](request)
            self.stats = self._engine.stats()
        return command is not None

    def _work(self, deliver: Callable[[list[Output]], object]) -> bool:
        """Step until the engine is idle. False after `stop`."""
        engine, rearm = self._engine, 0.0
        while engine.busy:
            if (now := time.monotonic()) >= rearm:
                exit_after(self._step_timeout + REARM_SECONDS)
                rearm = now + REARM_SECONDS
            outputs = engine.step()
            self.stats = engine.stats()
            self.steps += 1
            self.busy_slots += len(outputs)
            if outputs:
                deliver(outputs)
            for _ in range(self._inbox.qsize()):
                if not self._obey(self._inbox.get()):
                    return False
        return True
