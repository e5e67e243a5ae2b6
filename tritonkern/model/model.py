"""The model that `load` returns."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tritonkern.engine.decode_step import DecodeSteps
from tritonkern.engine.generation import Generation, Loop, Options, prefill_afresh
from tritonkern.engine.memory import gibibytes
from tritonkern.engine.runner import Runner
from tritonkern.model.conversation import Conversation
from tritonkern.model.streaming import OnToken, ReplyStream, check_callback, without_index
from tritonkern.runtime.checks import as_token_ids
from tritonkern.runtime.discovery import free_bytes
from tritonkern.runtime.errors import TooLargeError, UnsupportedError
from tritonkern.text.messages import Message
from tritonkern.text.tokenizer import Tokenizer

TokenIds = Sequence[int] | Tensor
Prompt = TokenIds | str | Sequence[Message]
# The cache outlives a call, and a tensor made in a caller's inference mode could not be updated outside it.
plain_tensors = torch.inference_mode(False)


class Model:
    """A loaded model. Every call starts from an empty state, and calls from several threads take turns.

    `mtp` is whether it drafts, and `drafter` says with what, or why not. `devices` has one for each stage, and `device`
    is the last of them.
    """

    def __init__(self, name: str, runner: Runner, tokenizer: Tokenizer | None) -> None:
        self.name, self.runner, self.steps, self.tokenizer = name, runner, DecodeSteps(runner), tokenizer
        self.device, self.context = runner.plan.device, runner.plan.context
        self.devices, self.vocabulary = runner.plan.devices, runner.decoder.vocabulary
        self.mtp, self.drafter = runner.decoder.head is not None, runner.plan.drafting.note
        self._turn = threading.RLock()

    def __repr__(self) -> str:
        device = list(map(str, self.devices)) if self.devices[1:] else str(self.device)
        return f"Model({self.name!r}, device={device!r}, context={self.context}, mtp={self.mtp})"

    @plain_tensors
    def logits(self, token_ids: TokenIds) -> Tensor:
        """float32 [T, vocabulary] on the model's device: row t predicts the token after token t."""
        tokens = self._on_device("token_ids", token_ids)
        with self._turn:
            self.runner.reserve(len(tokens))
            # One micro-batch's logits are held twice.
            size = self.runner.micro_batch_for(len(tokens))
            rows = len(tokens) + self.runner.pass_length(min(len(tokens), size))
            if (needed := 4 * rows * self.vocabulary) > (free := free_bytes(self.device)):
                raise TooLargeError(
                    f"the logits of {len(tokens):,} tokens need {gibibytes(needed)}, but {gibibytes(free)} are free"
                )
            logits = tokens.new_empty((len(tokens), self.vocabulary), dtype=torch.float32)
            computed = self.runner.all_logits(tokens)
            for first in range(0, len(tokens), size):
                logits[first : first + size] = next(computed)
            return logits

    def generate(
        self,
        prompt: Prompt,
        max_tokens: int = 128,
        temperature: float = 0.0,
        *,
        on_token: OnToken | None = None,
        **options: Any,
    ) -> Generation:
        """Continue token ids or a string, or reply to a list of messages. `options` are the fields of `Options`.

        `on_token(id, text)` is called as each token arrives, with the text that it completes; it must not call the
        model.
        """
        settings = Options(temperature, max_tokens=max_tokens, **options)
        return self._generate([prompt], settings, without_index(on_token))[0]

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        max_tokens: int = 128,
        temperature: float = 0.0,
        *,
        on_token: Callable[[int, int, str], object] | None = None,
        **options: Any,
    ) -> list[Generation]:
        """`generate` for each prompt, `load`'s `batch` at a time. `on_token` first gets the prompt's index."""
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise TypeError(f"prompts must be a list of prompts, not {type(prompts).__name__}")
        check_callback(on_token)
        return self._generate(prompts, Options(temperature, max_tokens=max_tokens, **options), on_token)

    def conversation(self, system: str | None = None, **variables: Any) -> Conversation:
        """`variables`, such as `enable_thinking=False`, go to the chat template."""
        return Conversation(self, system, variables)

    @plain_tensors
    def _generate(
        self,
        prompts: Sequence[Prompt],
        options: Options,
        on_token: Callable[[int, int, str], object] | None,
        prefill: Callable[[Runner, Tensor, int], Tensor] = prefill_afresh,
    ) -> list[Generation]:
        tokenizer, tokens = self.tokenizer, [self._on_device("prompt", self._encode(prompt)) for prompt in prompts]
        if not all(map(len, tokens)):
            raise ValueError("the prompt is empty; it needs at least one token")
        if options.stop_tokens is None and tokenizer:
            options = replace(options, stop_tokens=tokenizer.stop_tokens)
        streams = [ReplyStream(tokenizer, partial(on_token, index)) for index in range(len(tokens))] if on_token else []

        def report(index: int, token: int) -> None:
            if streams:
                streams[index].add(token)

        with self._turn:
            results = Loop(self.steps, options, report, prefill).run(tokens)
        for stream in streams:
            stream.finish()
        return [replace(result, text=tokenizer.decode(result.tokens)) if tokenizer else result for result in results]

    def _text_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise UnsupportedError(f"{self.name} has no tokenizer, so the prompt must be token ids")
        return self.tokenizer

    def _encode(self, prompt: Any) -> TokenIds:
        if isinstance(prompt, bytes | bytearray | Mapping):
            raise TypeError(f"prompt must be a string, token ids or a list of messages, not {type(prompt).__name__}")
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            return self._text_tokenizer().encode_chat(prompt)
        return self._text_tokenizer().encode(prompt) if isinstance(prompt, str) else prompt

    def _on_device(self, name: str, token_ids: Any) -> Tensor:
        ids = as_token_ids(name, token_ids)
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self.vocabulary:
                raise ValueError(f"token id {token} is outside the vocabulary of {self.vocabulary:,}")
        return torch.tensor(ids, dtype=torch.int64, device=self.device)
