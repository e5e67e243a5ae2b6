"""A loaded model, with what every request to it shares."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from tritonkern.model.model import Model
from tritonkern.model.options import Options
from tritonkern.runtime.display import one_line
from tritonkern.runtime.errors import UnsupportedError
from tritonkern.server.dispatcher import Dispatcher
from tritonkern.server.settings import DEFAULT_SAMPLING, Settings
from tritonkern.server.worker import Worker
from tritonkern.text.tokenizer import Tokenizer

Result = TypeVar("Result")

# Few, because each competes with the engine for the GIL; several, so that one long prompt holds up no other.
THREADS = 4
GPU_STEP_TIMEOUT, CPU_STEP_TIMEOUT = 120, 3600


class Service:
    def __init__(self, model: Model, settings: Settings) -> None:
        self.model, self.name, self.started = model, one_line(settings.alias or model.name), int(time.time())
        self.defaults = DEFAULT_SAMPLING | model.recommended_sampling | settings.defaults
        self.template_args, self.slots = settings.template_args, model.engine.plan.slots
        on_gpu = all(device.type == "cuda" for device in model.devices)
        timeout = settings.step_timeout or (GPU_STEP_TIMEOUT if on_gpu else CPU_STEP_TIMEOUT)
        self.worker = Worker(model.engine, timeout)
        self.dispatcher = Dispatcher(self.worker, self.slots + settings.max_queue)
        self.threads = ThreadPoolExecutor(THREADS, "tritonkern-prepare")
        self.takes_late_system = self._takes_late_system()
        self._warm_up()

    @property
    def tokenizer(self) -> Tokenizer:
        if self.model.tokenizer is None:
            raise UnsupportedError(f"{self.name} has no tokenizer")
        return self.model.tokenizer

    def summary(self) -> str:
        devices = ", ".join(map(str, self.model.devices))
        return f"{self.name} on {devices}, {self.slots} at once, with a context of {self.model.context:,}"

    async def in_thread(self, work: Callable[[], Result]) -> Result:
        return await asyncio.wrap_future(self.threads.submit(work))

    async def off_loop(self, work: Callable[[], Result]) -> Result:
        """For work that grows with a request's body. It holds a place in the queue meanwhile."""
        with self.dispatcher.preparing():
            return await self.in_thread(work)

    def _takes_late_system(self) -> bool:
        """Whether the template keeps a system message in its place, when that is not the first."""
        roles = "system", "system", "user", "assistant", "user", "system"
        chat = [{"role": role, "content": f"Pr0be{index}"} for index, role in enumerate(roles)]
        try:
            text = self.tokenizer.decode(self.tokenizer.encode_chat(chat))
        except ValueError:
            return False
        positions = [text.find(message["content"]) for message in chat]
        return -1 not in positions and positions == sorted(positions)

    def _warm_up(self) -> None:
        """The template and the grammars' vocabulary are built at their first use. A model may lack either."""
        tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
        chat = [{"role": "user", "content": "Hello"}]
        for prompt, options in ([0], {"json_schema": {}}), (chat, {"tools": [tool]}):
            with suppress(ValueError):
                self.model.prepare(prompt, Options(cache_prompt=True, **options))
