"""The model that `load` returns."""

import time
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from tritonkern.engine.engine import Engine
from tritonkern.engine.memory import gibibytes
from tritonkern.engine.request import Request
from tritonkern.engine.runner import LOGIT_ROWS
from tritonkern.model.conversation import Conversation
from tritonkern.model.driver import Driver, Inbox
from tritonkern.model.options import Options, recommended_sampling
from tritonkern.model.reply import Reply
from tritonkern.model.results import Generation, Piece
from tritonkern.model.streaming import Stream
from tritonkern.runtime.checks import as_token_ids
from tritonkern.runtime.copies import on_default_streams
from tritonkern.runtime.discovery import free_bytes
from tritonkern.runtime.errors import TooLargeError, UnsupportedError
from tritonkern.sampling.settings import request_seed
from tritonkern.text.chat_prompt import ChatPrompt, build_prompt
from tritonkern.text.messages import Message
from tritonkern.text.replies.constraint import GrammarCompiler, GrammarConstraint
from tritonkern.text.replies.formats import ReplyFormat, reply_format
from tritonkern.text.replies.grammar import Demands, reply_grammar
from tritonkern.text.replies.parser import ReplyParser
from tritonkern.text.tokenizer import Tokenizer

TokenIds = Sequence[int] | Tensor
Prompt = TokenIds | str | Sequence[Message]


def _check_callback(on_token: object) -> None:
    if on_token is not None and not callable(on_token):
        raise TypeError(f"on_token must be a function, not {type(on_token).__name__}")


class Model:
    """A loaded model. Calls from several threads run together, up to `load`'s `batch` at a time.

    `mtp` is whether it has an MTP head, and `drafter` says with what it drafts, or why not. `devices` has one for each
    stage, and `device` is the last of them. `recommended_sampling` has the keywords of `generate` that the file gives.
    """

    def __init__(self, name: str, engine: Engine, tokenizer: Tokenizer | None, metadata: Mapping[str, Any]) -> None:
        self.name, self.engine, self.tokenizer = name, engine, tokenizer
        self.device, self.devices, self.context = engine.plan.device, engine.plan.devices, engine.plan.context
        self.vocabulary, self.recommended_sampling = engine.decoder.vocabulary, recommended_sampling(metadata)
        self.mtp, self.drafter = engine.decoder.head is not None, engine.plan.drafting.note
        self._driver = Driver(engine)
        self._grammars = GrammarCompiler(tokenizer, self.vocabulary) if tokenizer else None

    def __repr__(self) -> str:
        device = list(map(str, self.devices)) if self.devices[1:] else str(self.device)
        return f"Model({self.name!r}, device={device!r}, context={self.context}, mtp={self.mtp})"

    def generate(
        self,
        prompt: Prompt,
        max_tokens: int = 128,
        temperature: float = 0.0,
        *,
        on_token: Callable[[int, str], object] | None = None,
        **options: Any,
    ) -> Generation:
        """Continue token ids or a string, or reply to a list of messages. `options` are the fields of `Options`.

        `on_token(id, text)` is called as each token arrives, with the text that it completes; it must not call the
        model.
        """
        _check_callback(on_token)
        indexed = None if on_token is None else lambda _, token, text: on_token(token, text)
        return self.generate_batch([prompt], max_tokens, temperature, on_token=indexed, **options)[0]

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
        began = time.perf_counter()
        self._driver.check_caller()
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise TypeError(f"prompts must be a list of prompts, not {type(prompts).__name__}")
        _check_callback(on_token)
        settings = Options(temperature, max_tokens=max_tokens, **options)
        replies = [self.prepare(prompt, settings, index) for index, prompt in enumerate(prompts)]
        for reply in replies:
            reply.began = began
        with closing(self._run(replies)) as pieces:
            for index, piece in pieces:
                if on_token is not None and piece.tokens:
                    self._driver.call_back(on_token, index, piece.tokens[0], piece.text)
        return [reply.result() for reply in replies]

    def stream(self, prompt: Prompt, max_tokens: int = 128, temperature: float = 0.0, **options: Any) -> Stream:
        """`generate`, a `Piece` at a time. The arguments are checked now, and the work starts with the loop."""
        self._driver.check_caller()
        return Stream(self._run([self.prepare(prompt, Options(temperature, max_tokens=max_tokens, **options))]))

    def conversation(self, system: str | None = None, **variables: Any) -> Conversation:
        """`variables`, such as `enable_thinking=False` or `tools`, go to the chat template."""
        return Conversation(self, system, variables)

    def logits(self, token_ids: TokenIds) -> Tensor:
        """float32 [T, vocabulary] on the model's device: row t predicts the token after token t."""

        def store(position: int, rows: Tensor) -> None:
            logits[position : position + len(rows)] = rows

        self._driver.check_caller()
        request = Request(as_token_ids("token_ids", token_ids), 0, on_logits=store)
        if not (count := len(request.prompt)):
            return torch.empty((0, self.vocabulary), dtype=torch.float32, device=self.device)
        self.engine.check(request)
        # The rows that the engine computes at once are held twice.
        needed = 4 * (count + min(count, LOGIT_ROWS[-1])) * self.vocabulary
        if needed > (free := free_bytes(self.device)):
            raise TooLargeError(
                f"the logits of {count:,} tokens need {gibibytes(needed)}, but {gibibytes(free)} are free"
            )
        with on_default_streams([self.device]):
            logits = torch.empty((count, self.vocabulary), dtype=torch.float32, device=self.device)
        deque(self._run([Reply(request, time.perf_counter())]), maxlen=0)
        # The request has ended, so the device has written them. The allocator must know that another stream reads them.
        if logits.is_cuda:
            logits.record_stream(torch.cuda.current_stream(self.device))
        return logits

    def prepare(self, prompt: Prompt, options: Options, index: int = 0) -> Reply:
        """A checked request and the reader of its outputs, for a caller that steps `engine` itself. Thread-safe.

        `index` is the prompt's number in its batch, which gives it noise of its own.
        """
        began, chat = time.perf_counter(), self._chat_prompt(prompt, options)
        if chat:
            ids = chat.ids
        elif isinstance(prompt, str):
            ids = self._tokenizer_for("a string").encode(prompt)
        else:
            ids = as_token_ids("prompt", prompt)
        if options.stop:
            self._tokenizer_for("stop")
        stop_tokens = options.stop_tokens
        if stop_tokens is None:
            stop_tokens = self.tokenizer.stop_tokens if self.tokenizer else ()
        form, demands = reply_format(chat) if chat else ReplyFormat(), options.demands
        lookup = options.lookup
        if lookup is None:
            lookup = options.drafter is None and self.engine.plan.drafting.lookup
        request = Request(
            ids,
            options.max_tokens,
            options,
            seed=request_seed(options.seed, index),
            stop_tokens=frozenset(stop_tokens),
            constraint=self._constraint(form, demands, stop_tokens),
            logprobs=options.logprobs,
            prompt_logprobs=options.prompt_logprobs,
            cache_prompt=options.cache_prompt,
            boundaries=chat.boundaries if chat else (),
            share_passes=options.share_passes,
            lookup=lookup,
            draft_length=options.draft_length,
            drafter=options.drafter,
            index=index,
        )
        self.engine.check(request)
        has_parts = form.thought or (form.calls and demands.tools)
        parser = ReplyParser(form, demands.tools or {}, demands.several_calls) if has_parts else None
        return Reply(request, began, self.tokenizer, options.stop or (), parser)

    def _constraint(
        self, form: ReplyFormat, demands: Demands, stop_tokens: Collection[int]
    ) -> GrammarConstraint | None:
        if form.calls is None:
            if demands.requires_call:
                raise UnsupportedError(
                    f"tool_choice cannot be enforced: {self.name}'s template has no known tool calls"
                )
            demands = demands._replace(tools=None)
        if not (subject := demands.subject):
            return None
        if self._grammars is None:
            raise UnsupportedError(f"{self.name} has no tokenizer, so it cannot follow {subject}")
        written = "" if form.is_thinking else form.written
        return self._grammars.constraint(reply_grammar(form, demands), stop_tokens, subject, written)

    def _tokenizer_for(self, what: str) -> Tokenizer:
        if self.tokenizer is None:
            raise UnsupportedError(f"{self.name} has no tokenizer, so it takes token ids and not {what}")
        return self.tokenizer

    def _chat_prompt(self, prompt: Any, options: Options) -> ChatPrompt | None:
        """None unless the prompt is a list of messages."""
        if isinstance(prompt, bytes | bytearray | Mapping):
            raise TypeError(f"prompt must be a string, token ids or a list of messages, not {type(prompt).__name__}")
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            variables = {**(options.template_args or {}), "tools": options.tools}
            tokenizer = self._tokenizer_for("messages")
            return build_prompt(tokenizer, prompt, variables, options.continue_final_message, options.cache_prompt)
        for name in "tools", "template_args", "continue_final_message":
            if getattr(options, name):
                raise ValueError(f"{name} needs a prompt that is a list of messages")
        return None

    def _run(self, replies: Sequence[Reply]) -> Generator[tuple[int, Piece], None, None]:
        """The pieces of the replies, each with its prompt's index. Closing this aborts what has not ended."""
        inbox, waiting = Inbox(), iter(replies)
        running: dict[Request, Reply] = {}

        def start(count: int) -> None:
            for reply in islice(waiting, count):
                running[reply.request] = reply
                self._driver.add(reply.request, inbox)

        try:
            # Enough to keep every slot busy. The engine's queue is FIFO, so more would hold up other threads' calls.
            start(2 * self.engine.plan.slots)
            while running:
                output, arrival = self._driver.receive(inbox)
                if (reply := running.get(output.request)) is None:
                    continue
                # The tokens before an error are handed on first.
                sound = output if output.error is None else replace(output, finish_reason=None, error=None)
                pieces = reply.feed(sound, arrival)
                if reply.done:
                    self._driver.abort([reply.request])
                    del running[reply.request]
                    start(1)
                for piece in pieces:
                    yield reply.request.index, piece
                if output.error is not None and not reply.done:
                    raise output.error
        finally:
            self._driver.abort(running)
