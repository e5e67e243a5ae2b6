"""The model that `load` returns, and conversations with it."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tritonkern.engine.generation import Generation, Loop, Options, read_afresh
from tritonkern.engine.plan import gibibytes
from tritonkern.engine.prefix import Prefix, shared_length
from tritonkern.engine.rounds import Rounds
from tritonkern.engine.runner import Runner
from tritonkern.runtime.checks import as_token_ids
from tritonkern.runtime.discovery import free_bytes
from tritonkern.runtime.errors import TooLargeError, UnsupportedError
from tritonkern.text.chat_template import Message
from tritonkern.text.tokenizer import Tokenizer

TokenIds = Sequence[int] | Tensor
Prompt = TokenIds | str | Sequence[Message]
OnToken = Callable[[int, str], object]
# The cache outlives a call, and a tensor made in a caller's inference mode could not be updated outside it.
plain_tensors = torch.inference_mode(False)


def _check_callback(on_token: object) -> None:
    if on_token is not None and not callable(on_token):
        raise TypeError(f"on_token must be a function, not {type(on_token).__name__}")


def _without_index(on_token: OnToken | None) -> Callable[[int, int, str], object] | None:
    _check_callback(on_token)
    return None if on_token is None else lambda _, token, text: on_token(token, text)


class _ReplyStream:
    """Calls `on_token` for each token of a reply, with texts that add up to the reply's.

    A token that ends inside a character is held until the next: if none comes, its text ends with U+FFFD.
    """

    def __init__(self, tokenizer: Tokenizer | None, on_token: OnToken) -> None:
        self._text, self._on_token = tokenizer.stream() if tokenizer else None, on_token
        self._held: tuple[int, str] | None = None

    def add(self, token: int) -> None:
        self._release("")
        self._held = token, self._text.step(token) if self._text else ""
        if not (self._text and self._text.is_inside_character):
            self._release("")

    def finish(self) -> None:
        self._release(self._text.finish() if self._text else "")

    def _release(self, ending: str) -> None:
        if self._held:
            (token, text), self._held = self._held, None
            self._on_token(token, text + ending)


class Model:
    """A loaded model. Every call starts from an empty state, and calls from several threads take turns.

    `mtp` is whether it drafts, and `drafter` says with what, or why not. `devices` has one for each stage, and `device`
    is the last of them.
    """

    def __init__(self, name: str, runner: Runner, tokenizer: Tokenizer | None) -> None:
        self.name, self.runner, self.rounds, self.tokenizer = name, runner, Rounds(runner), tokenizer
        self.device, self.context = runner.plan.device, runner.plan.context
        self.devices, self.vocabulary = runner.plan.devices, runner.network.vocabulary
        self.mtp, self.drafter = runner.network.head is not None, runner.plan.drafting.note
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
        return self._generate([prompt], settings, _without_index(on_token))[0]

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
        _check_callback(on_token)
        return self._generate(prompts, Options(temperature, max_tokens=max_tokens, **options), on_token)

    def conversation(self, system: str | None = None, **variables: Any) -> "Conversation":
        """`variables`, such as `enable_thinking=False`, go to the chat template."""
        return Conversation(self, system, variables)

    @plain_tensors
    def _generate(
        self,
        prompts: Sequence[Prompt],
        options: Options,
        on_token: Callable[[int, int, str], object] | None,
        read: Callable[[Runner, Tensor, int], Tensor] = read_afresh,
    ) -> list[Generation]:
        tokenizer, tokens = self.tokenizer, [self._on_device("prompt", self._encode(prompt)) for prompt in prompts]
        if not all(map(len, tokens)):
            raise ValueError("the prompt is empty; it needs at least one token")
        if options.stop_tokens is None and tokenizer:
            options = replace(options, stop_tokens=tokenizer.stop_tokens)
        streams = (
            [_ReplyStream(tokenizer, partial(on_token, index)) for index in range(len(tokens))] if on_token else []
        )

        def report(index: int, token: int) -> None:
            if streams:
                streams[index].add(token)

        with self._turn:
            results = Loop(self.rounds, options, report, read).run(tokens)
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


class Conversation:
    """A chat that keeps the model's state between turns. `messages` is its history, and may be edited.

    Any other use of the model in between is safe: the next turn then reads the whole history again.
    """

    def __init__(self, model: Model, system: str | None, variables: Mapping[str, Any]) -> None:
        self.model, self.variables, self._tokenizer = model, variables, model._text_tokenizer()
        self.messages: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self._prefix = Prefix()

    def send(
        self,
        text: str,
        max_tokens: int = 1024,
        temperature: float = 0.0,
        *,
        on_token: OnToken | None = None,
        **options: Any,
    ) -> Generation:
        """Add the user's message and the model's reply, with the arguments of `generate`. An error adds neither."""
        if not isinstance(text, str):
            raise TypeError(f"text must be a string, not {type(text).__name__}")
        settings, prefix = Options(temperature, max_tokens=max_tokens, **options), self._prefix
        messages = [*self.messages, {"role": "user", "content": text}]
        prompt = self._tokenizer.encode_chat(messages, **self.variables)
        # A template may rewrite the end of this prompt once the turn is history. A made-up next turn shows from where.
        later = [*messages, {"role": "assistant", "content": "A"}, {"role": "user", "content": "B"}]
        lasting = shared_length(prompt, self._tokenizer.encode_chat(later, **self.variables))

        def read(runner: Runner, tokens: Tensor, slot: int) -> Tensor:
            return prefix.read(runner, tokens, prompt, lasting)

        with self.model._turn:
            prefix.reused = 0
            (result,) = self.model._generate([prompt], settings, _without_index(on_token), read)
            if max_tokens:
                prefix.extend(self.model.runner, prompt + result.tokens)
        self.messages += [messages[-1], {"role": "assistant", "content": result.text}]
        return replace(result, cached_tokens=prefix.reused)
