"""`load`, and the model that it returns."""

import operator
import os
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from tritonkern.model.file import ModelFile, open_model
from tritonkern.model.generation import Generation, generate
from tritonkern.model.plan import build_network, gibibytes, make_plan
from tritonkern.model.reader import Reader
from tritonkern.model.runner import Runner
from tritonkern.model.sampling import Sampling
from tritonkern.model.tokenizer import Tokenizer, load_tokenizer
from tritonkern.model.warmup import warm_up
from tritonkern.runtime.discovery import choose_device, free_bytes
from tritonkern.runtime.errors import TooLargeError, UnsupportedError

TokenIds = Sequence[int] | Tensor
Prompt = TokenIds | str | Sequence[Mapping[str, Any]]
# The cache outlives a call, and a tensor made in a caller's inference mode could not be updated outside it.
_plain_tensors = torch.inference_mode(False)


class Model:
    """A loaded model. Every call starts from an empty state, and calls from several threads take turns."""

    def __init__(self, name: str, runner: Runner, tokenizer: Tokenizer | None) -> None:
        self.name, self.runner, self.tokenizer = name, runner, tokenizer
        self.device, self.context = runner.plan.device, runner.plan.context
        self.vocabulary = runner.network.vocabulary
        self._turn = threading.Lock()

    def __repr__(self) -> str:
        return f"Model({self.name!r}, device={str(self.device)!r}, context={self.context})"

    @_plain_tensors
    def logits(self, token_ids: TokenIds) -> Tensor:
        """float32 [T, vocabulary] on the model's device: row t predicts the token after token t."""
        tokens = self._on_device(token_ids)
        with self._turn:
            self.runner.reserve(len(tokens))
            # One micro-batch's logits are held twice.
            rows = len(tokens) + min(len(tokens), self.runner.micro_batch)
            if (needed := 4 * rows * self.vocabulary) > (free := free_bytes(self.device)):
                raise TooLargeError(
                    f"the logits of {len(tokens):,} tokens need {gibibytes(needed)}, but {gibibytes(free)} are free"
                )
            logits = tokens.new_empty((len(tokens), self.vocabulary), dtype=torch.float32)
            if len(tokens):
                self.runner.clear()
                parts = logits.split(self.runner.micro_batch)
                for part, stream in zip(parts, self.runner.micro_batches(tokens), strict=True):
                    part.copy_(self.runner.network.logits(stream))
            return logits

    @_plain_tensors
    def generate(
        self,
        prompt: Prompt,
        max_tokens: int = 128,
        temperature: float = 0.0,
        *,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | None = None,
        stop_tokens: Collection[int] | None = None,
        on_token: Callable[[int, str], object] | None = None,
    ) -> Generation:
        """Continue token ids or a string, or reply to a list of messages.

        `stop_tokens` defaults to every end-of-generation token of the file. `on_token(id, text)` is called as each
        token arrives, with the text that it completes; it must not call the model.
        """
        sampling = Sampling(temperature, top_k, top_p, min_p)
        if not isinstance(max_tokens, int) or max_tokens < 0:
            raise ValueError(f"max_tokens is {max_tokens!r}; expected a whole number, 0 or more")
        generator = torch.Generator(self.device)
        if seed is None:
            generator.seed()
        else:
            generator.manual_seed(operator.index(seed) % 2**64)
        tokens = self._on_device(self._encode(prompt))
        if not len(tokens):
            raise ValueError("the prompt is empty; it needs at least one token")
        if stop_tokens is None:
            stop_tokens = self.tokenizer.stop_tokens if self.tokenizer else ()
        text = self.tokenizer.stream() if self.tokenizer else None

        def report(token: int) -> None:
            if on_token:
                on_token(token, text.step(token) if text else "")

        with self._turn:
            result = generate(self.runner, tokens, max_tokens, sampling, generator, stop_tokens, report)
        return replace(result, text=self.tokenizer.decode(result.tokens)) if self.tokenizer else result

    def _encode(self, prompt: Any) -> TokenIds:
        is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
        if not is_chat and not isinstance(prompt, str):
            return prompt
        if self.tokenizer is None:
            raise UnsupportedError(f"{self.name} has no tokenizer, so the prompt must be token ids")
        return self.tokenizer.encode_chat(prompt) if is_chat else self.tokenizer.encode(prompt)

    def _on_device(self, token_ids: Any) -> Tensor:
        try:
            ids = list(map(operator.index, token_ids.tolist() if isinstance(token_ids, Tensor) else token_ids))
        except TypeError as error:
            raise TypeError(f"token ids must be a flat sequence of integers: {error}") from None
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self.vocabulary:
                raise ValueError(f"token id {token} is outside the vocabulary of {self.vocabulary:,}")
        return torch.tensor(ids, dtype=torch.int64, device=self.device)


@_plain_tensors
def load(
    path: str | os.PathLike[str] | ModelFile,
    device: torch.device | str | int | None = None,
    mtp: bool | str | os.PathLike[str] | None = None,
    context: int | None = None,
    *,
    progress: bool = True,
) -> Model:
    """Load a GGUF file. Everything is checked before a weight is read.

    `device=None` is the best device, and `context=None` is the file's context, or as much of it as fits. Progress
    bars go to stderr when it is a terminal.
    """
    if mtp is not None and mtp is not False:
        raise UnsupportedError("drafting with an MTP head is not supported; pass mtp=None or mtp=False")
    file = path if isinstance(path, ModelFile) else open_model(path)
    plan = make_plan(file, choose_device(device), context)
    tokenizer = load_tokenizer(file.metadata)
    hidden = None if progress else True
    with tqdm(desc="Loading", total=plan.file_bytes, unit="B", unit_scale=True, leave=False, disable=hidden) as bar:
        runner = Runner(build_network(Reader(file, plan.device, plan.outline.dtype, bar.update)), plan)
    if plan.device.type == "cuda" and os.environ.get("TRITONKERN_NO_WARMUP", "0") in ("", "0"):
        warm_up(runner, progress)
    return Model(file.name, runner, tokenizer)
