"""Turns the engine's outputs for one request into text."""

import time
from collections.abc import Sequence

from tritonkern.engine.request import Logprob, Output, Request
from tritonkern.model.results import Generation, Piece
from tritonkern.text.messages import ToolCall
from tritonkern.text.replies.parser import ReplyParser
from tritonkern.text.scanner import Scanner
from tritonkern.text.tokenizer import Tokenizer


class Reply:
    """Give `request` to the engine, and `feed` this its outputs until it is `done`.

    It works a token at a time, so nothing depends on how many tokens an output has. A piece whose text is incomplete,
    as it ends inside a character or with the start of a stop string, waits for the next token or the end.
    """

    def __init__(
        self,
        request: Request,
        began: float,
        tokenizer: Tokenizer | None = None,
        stop: Sequence[str] = (),
        parser: ReplyParser | None = None,
    ) -> None:
        self.request, self.began, self._parser = request, began, parser
        self._decoder = tokenizer.stream() if tokenizer else None
        self._stops = Scanner(stop) if stop else None
        self._waiting: Piece | None = None
        self._result: Generation | None = None

        self._tokens: list[int] = []
        self._logprobs: list[Logprob] = []
        self._prompt_logprobs: list[Logprob] = []
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: list[ToolCall] = []
        self._stop_string: str | None = None
        self._later_tokens = self._drafted = self._accepted = self._cached = 0
        self._first_time: float | None = None
        self._seconds = 0.0

    @property
    def done(self) -> bool:
        return self._result is not None

    def result(self) -> Generation:
        if self._result is None:
            raise RuntimeError("the reply has not ended")
        return self._result

    def feed(self, output: Output, arrival: float | None = None) -> list[Piece]:
        """Raises the output's error. `arrival` is its `time.perf_counter()`, if that was not just now.

        At a stop string the reply is done before the engine knows, and the caller aborts the request.
        """
        if self._result is not None:
            return []
        self._count(output, time.perf_counter() if arrival is None else arrival)
        pieces = []
        for index, token in enumerate(output.tokens):
            if self._waiting:
                pieces.append(self._release(self._waiting))
            text = self._before_stop(self._decoder.step(token)) if self._decoder else ""
            piece = Piece(text, [token], output.logprobs[index : index + 1], "", "", [])
            if self._stop_string is not None:
                return [*pieces, self._finish(piece, "stop")]
            if (self._stops and self._stops.held) or (self._decoder and self._decoder.is_inside_character):
                self._waiting = piece
            else:
                pieces.append(self._release(piece))
        if output.error is not None:
            raise output.error
        if output.finish_reason is not None:
            piece = self._waiting or Piece()
            piece.text += self._before_stop(self._decoder.finish()) if self._decoder else ""
            piece.text += self._stops.flush() if self._stops else ""
            pieces.append(self._finish(piece, output.finish_reason if self._stop_string is None else "stop"))
        return pieces

    def _count(self, output: Output, arrival: float) -> None:
        self._prompt_logprobs += output.prompt_logprobs
        self._drafted += output.drafted
        self._accepted += output.accepted
        self._cached = output.cached_tokens or self._cached
        if sampled := len(output.tokens) + (output.stop_token is not None):
            if self._first_time is None:
                self._first_time = arrival
            else:
                self._later_tokens, self._seconds = self._later_tokens + sampled, arrival - self._first_time

    def _before_stop(self, text: str) -> str:
        if self._stops:
            text, self._stop_string, _ = self._stops.feed(text)
        return text

    def _release(self, piece: Piece, reason: str | None = None) -> Piece:
        self._waiting = None
        if self._parser:
            self._parser.feed(piece.text, piece)
            if reason:
                self._parser.finish(piece, is_complete=reason == "stop" and self._stop_string is None)
            self._reasoning.append(piece.reasoning)
            self._calls += piece.tool_calls
        else:
            piece.content = piece.text
        self._tokens += piece.tokens
        self._logprobs += piece.logprobs
        self._text.append(piece.text)
        self._content.append(piece.content)
        return piece

    def _finish(self, piece: Piece, reason: str) -> Piece:
        self._release(piece, reason)
        piece.result = self._result = Generation(
            tokens=self._tokens,
            text="".join(self._text) if self._decoder else None,
            finish_reason=reason,
            prompt_tokens=len(self.request.prompt),
            time_to_first_token=None if self._first_time is None else self._first_time - self.began,
            tokens_per_second=self._later_tokens / self._seconds if self._seconds else None,
            drafts_made=self._drafted,
            drafts_accepted=self._accepted,
            cached_tokens=self._cached,
            reasoning="".join(self._reasoning),
            content="".join(self._content) if self._decoder else None,
            tool_calls=self._calls,
            logprobs=None if self.request.logprobs is None else self._logprobs,
            prompt_logprobs=None if self.request.prompt_logprobs is None else self._prompt_logprobs,
            stop_string=self._stop_string,
        )
        return piece
