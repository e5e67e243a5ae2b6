"""Runs the requests of any number of threads in one engine, with no thread of its own."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from tritonkern.engine.engine import Engine
from tritonkern.engine.request import Output, Request

# A call's outputs, each with the time of its arrival.
Inbox = deque[tuple[Output, float]]
# In seconds. It matters only if the thread that should have woken a sleeper was interrupted.
LONGEST_SLEEP = 0.1


class _ThreadState(threading.local):
    in_callback = False


class Driver:
    """A caller whose inbox is empty steps the engine for everybody, or sleeps while another does.

    `add` and `abort` never wait: they leave an order for the next step. So no caller starves, and the garbage collector
    may abort a dropped stream at any point of any thread.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._engine_lock = engine, threading.Lock()
        # A Condition would do, but KeyboardInterrupt can leave its lock held. Each sleeper waits for a lock of its own.
        self._sleepers: deque[threading.Lock] = deque()
        self._orders: deque[tuple[Callable[[Request], None], Request]] = deque()
        self._inboxes: dict[Request, Inbox] = {}
        self._unfiled: list[Output] = []
        self._thread = _ThreadState()

    def check_caller(self) -> None:
        if self._thread.in_callback:
            raise RuntimeError("on_token and drafters must not call the model; the body of a `stream` loop may")

    def call_back(self, function: Callable[..., Any], *args: Any) -> None:
        outer = self._thread.in_callback
        try:
            self._thread.in_callback = True
            function(*args)
        finally:
            self._thread.in_callback = outer

    def add(self, request: Request, inbox: Inbox) -> None:
        self._inboxes[request] = inbox
        self._orders.append((self._engine.add, request))

    def abort(self, requests: Iterable[Request]) -> None:
        """Harmless for a request that has ended."""
        for request in requests:
            if self._inboxes.pop(request, None) is not None:
                self._orders.append((self._engine.abort, request))
        if self._orders:
            self._if_free(self._follow_orders)

    def receive(self, inbox: Inbox) -> tuple[Output, float]:
        """The next output. Some request of the inbox must not have ended."""
        self.check_caller()
        while not inbox:
            if not self._if_free(self._step, inbox):
                bell = threading.Lock()
                bell.acquire()
                self._sleepers.append(bell)
                if not inbox and self._engine_lock.locked():
                    bell.acquire(timeout=LONGEST_SLEEP)
        return inbox.popleft()

    def _if_free(self, function: Callable[..., None], *args: Any) -> bool:
        """Call `function` with the engine to itself, unless the engine is in use."""
        held: list[bool] = []
        try:
            # One C call takes the lock and records it, so that KeyboardInterrupt cannot come between the two.
            held.extend(map(self._engine_lock.acquire, [False]))
            if held[0]:
                self.call_back(function, *args)
        finally:
            if held == [True]:
                self._engine_lock.release()
                self._wake_sleepers()
        return held[0]

    def _wake_sleepers(self) -> None:
        for _ in range(len(self._sleepers)):
            with suppress(IndexError):  # another thread may be waking them too
                self._sleepers.popleft().release()

    def _follow_orders(self) -> None:
        while self._orders:
            order, request = self._orders[0]
            del self._orders[0]  # no call, after which KeyboardInterrupt could lose the order
            order(request)

    def _step(self, inbox: Inbox) -> None:
        self._file()  # what a caller that was interrupted left
        self._follow_orders()
        if inbox:
            return
        if not self._engine.busy:
            raise RuntimeError("the engine lost this request, in another call that failed or was interrupted")
        self._unfiled = self._engine.step()
        self._file()
        self._follow_orders()

    def _file(self) -> None:
        now, outputs = time.perf_counter(), self._unfiled
        while outputs:
            output = outputs[0]
            inbox = self._inboxes.get(output.request)
            # No call stands between these lines, so KeyboardInterrupt can neither lose an output nor repeat it.
            if inbox is not None:
                inbox += [(output, now)]
            del outputs[0]
            if output.finish_reason is not None:
                self._inboxes.pop(output.request, None)
