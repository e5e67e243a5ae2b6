"""What runtimes built on torch share, and tritonkern itself."""

import gc
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

import tritonkern as tk
from bench.protocol.engine import Engine
from bench.protocol.jobs import Reply
from tritonkern.runtime.capture import wait_for
from tritonkern.timing.clocks import seconds
from tritonkern.timing.teacher_forcing import TeacherForcing


class TorchEngine(Engine):
    model: Any = None

    @abstractmethod
    def next_logits(self, tokens: list[int], fresh: bool) -> Tensor:
        """The logits after `tokens`."""

    def describe(self) -> dict[str, Any]:
        versions = {"torch": str(torch.__version__), "triton": triton.__version__}
        return {
            "cards": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
            "versions": versions | {"hip": torch.version.hip, "cuda": torch.version.cuda},
            "threads": torch.get_num_threads(),
        }

    def unload(self) -> None:
        self.model = None
        gc.collect()
        torch.cuda.empty_cache()

    @torch.no_grad()
    def feed(self, tokens: list[int], fresh: bool) -> tuple[int, float]:
        best: list[Any] = []

        def step() -> None:
            logit, token = self.next_logits(tokens, fresh).flatten().max(0)
            best.extend((logit, int(token)))

        took = seconds(step, self.model.device)
        if not best[0].isfinite():  # a NaN anywhere is the maximum
            raise ValueError("the logits are not finite")
        return best[1], took

    def released_bytes(self) -> int:
        gpus = range(torch.cuda.device_count())
        return sum(torch.cuda.max_memory_reserved(gpu) - torch.cuda.memory_reserved(gpu) for gpu in gpus)


class Tritonkern(TorchEngine):
    forcing: Any = None

    def unload(self) -> None:
        self.forcing = None
        super().unload()

    def load(self) -> None:
        self.model = tk.load(self.path, context=self.context, progress=False, **self.settings.load)
        if (size := self.settings.micro_batch) != "auto":
            self.model.engine.limit_micro_batch(size)
        self.forcing = TeacherForcing(self.model.engine)
        wait_for(self.model.device)

    def next_logits(self, tokens: list[int], fresh: bool) -> Tensor:
        return self.forcing.prefill(tokens) if fresh else self.forcing.decode([tokens])

    def stock(self, prompt: list[int], count: int, stop_tokens: Sequence[int]) -> Reply:
        wait_for(self.model.device)  # a request that met a stop token leaves a step running
        result = self.model.generate(prompt, count, stop_tokens=stop_tokens, lookup=False)
        return Reply(
            tokens=result.tokens,
            finish_reason=result.finish_reason,
            first_token_seconds=result.time_to_first_token,
            tokens_per_second=result.tokens_per_second,
            step_seconds=[],
        )
