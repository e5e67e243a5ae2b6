"""transformers as a runtime, unpatched, on the same GGUF file."""

import time
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor

from bench.protocol.engine import make_reply
from bench.protocol.jobs import Reply
from bench.protocol.torch_engines import TorchEngine
from tritonkern.runtime.capture import wait_for


class StockTransformers(TorchEngine):
    cache: Any = None

    def describe(self) -> dict[str, Any]:
        facts = super().describe()
        facts["versions"]["transformers"] = transformers.__version__
        return facts

    def load(self) -> None:
        options = {"dtype": getattr(torch, self.settings.dtype), "device_map": self.settings.device}
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            self.path.parent, gguf_file=self.path.name, local_files_only=True, **options
        )
        # The file's own stop tokens and sampling settings would fill in whatever a request leaves out.
        self.model.generation_config = transformers.GenerationConfig()
        wait_for(self.model.device)

    def unload(self) -> None:
        self.cache = None
        super().unload()

    def next_logits(self, tokens: list[int], fresh: bool) -> Tensor:
        if fresh:
            self.cache = None
        ids = torch.tensor([tokens], device=self.model.device)
        output = self.model(ids, past_key_values=self.cache, use_cache=True, logits_to_keep=1)
        self.cache = output.past_key_values
        return output.logits

    def stock(self, prompt: list[int], count: int, stop_tokens: Sequence[int]) -> Reply:
        ids, times = torch.tensor([prompt], device=self.model.device), []
        # A streamer is given the prompt, and then each token once it is on the host.
        clock = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
        options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": list(stop_tokens) or None}
        began = time.perf_counter()
        output = self.model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **options)
        return make_reply(output[0, len(prompt) :].tolist(), stop_tokens, times[1] - began, times[-1] - times[1])
