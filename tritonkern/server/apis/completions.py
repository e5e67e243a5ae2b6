"""Completions of text or token ids: OpenAI's, and llama-server's own."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from tritonkern.engine.request import Logprob
from tritonkern.model.results import Piece
from tritonkern.server.apis.base import Api
from tritonkern.server.apis.fields import Controls, StreamOptions, TopLogprobs
from tritonkern.server.apis.openai_shapes import Envelope, finish_reason, logprob_entries, token_bytes
from tritonkern.server.jobs import Choice, Job
from tritonkern.server.service import Service
from tritonkern.server.wire import Json, event


class PromptRequest(Controls):
    prompt: Any
    return_tokens: bool = False

    def prompts(self) -> list[Any]:
        """`prompt` is a string, a list of token ids, or a list of either."""

        def is_one(prompt: Any) -> bool:
            return isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int})

        if is_one(self.prompt):
            return [self.prompt]
        if isinstance(self.prompt, list) and all(map(is_one, self.prompt)):
            return self.prompt
        raise TypeError("prompt must be a string, a list of token ids, or a list of either")


class CompletionRequest(PromptRequest):
    echo: bool = False
    suffix: str = ""
    logprobs: TopLogprobs | None = None
    stream_options: StreamOptions = StreamOptions()


class NativeRequest(PromptRequest):
    n_probs: TopLogprobs = 0


class Completions(Api):
    def __init__(self, service: Service, body: Json) -> None:
        request = CompletionRequest.model_validate(body)
        if request.suffix:
            raise ValueError("suffix is not supported")
        scoring: Json = {"prompt_logprobs": request.logprobs} if request.echo else {}
        # lm-eval asks for one token and drops the last entry. So that token needs an entry, even if it ends the text.
        if request.echo and request.logprobs is not None and request.max_tokens == 1:
            scoring["stop_tokens"] = ()
        self.ask(service, request, request.prompts(), logprobs=request.logprobs, **scoring)
        self._envelope = Envelope(self, "cmpl-", "text_completion", request.stream_options.include_usage)
        self._return_tokens, self._offsets = request.return_tokens, Counter[int]()
        self._to_echo = set(range(len(self.prompts) * self.n) if request.echo else ())

    def _key(self, token: int) -> str:
        """Part of a character is written as OpenAI does, so that no two tokens look alike."""
        spelled = token_bytes(self.service, token)
        try:
            return spelled.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)

    def _logprobs(self, choice: Choice, first: Sequence[int], logprobs: Sequence[Logprob]) -> Json:
        """The prompt's `first` token has no probability."""
        tokens = [*first, *(each.token for each in logprobs)]
        # A character is counted at its first byte.
        lengths = (sum(byte >> 6 != 2 for byte in token_bytes(self.service, token)) for token in tokens)
        *offsets, self._offsets[choice.index] = accumulate(lengths, initial=self._offsets[choice.index])
        tops = [{self._key(token): value for token, value in (*each.top, each[:2])} for each in logprobs]
        return {
            "tokens": list(map(self._key, tokens)),
            "token_logprobs": [None] * len(first) + [each.logprob for each in logprobs],
            "top_logprobs": [None] * len(first) + tops,
            "text_offset": offsets,
        }

    def _choice(self, choice: Choice, text: str | None, tokens: list[int], logprobs: list[Logprob] | None) -> Json:
        text, first, logprobs = text or "", [], logprobs or []
        if choice.index in self._to_echo:
            self._to_echo.remove(choice.index)
            prompt, tokenizer = self.prompts[choice.index // self.n], self.service.model.tokenizer
            text = (prompt if isinstance(prompt, str) else tokenizer.decode(prompt) if tokenizer else "") + text
            first, logprobs = [choice.reply.request.prompt[0]], choice.prompt_logprobs + logprobs
        scores = None if self.options.logprobs is None else self._logprobs(choice, first, logprobs)
        fields = {"index": choice.index, "text": text, "logprobs": scores, "finish_reason": None}
        return fields | {"tokens": tokens} if self._return_tokens else fields

    def whole(self, job: Job) -> Json:
        choices = []
        for choice in job.choices:
            result = choice.reply.result()
            fields = self._choice(choice, result.text, result.tokens, result.logprobs)
            choices.append(fields | {"finish_reason": finish_reason(choice)})
        return self._envelope.whole(job, choices)

    def delta(self, choice: Choice, piece: Piece) -> bytes:
        if not (piece.tokens or piece.text or choice.index in self._to_echo):
            return b""
        return self._envelope.chunk(self._choice(choice, piece.text, piece.tokens, piece.logprobs))

    def ending(self, choice: Choice) -> bytes:
        return self._envelope.ending(choice, {"text": ""})

    def closing(self, job: Job) -> bytes:
        return self._envelope.closing(job)


class NativeCompletion(Api):
    def __init__(self, service: Service, body: Json) -> None:
        request = NativeRequest.model_validate(body)
        self.ask(service, request, request.prompts(), logprobs=request.n_probs or None)
        self._return_tokens = request.return_tokens

    def _part(self, choice: Choice, text: str | None, tokens: list[int], logprobs: list[Logprob] | None) -> Json:
        fields = {"index": choice.index, "content": text or "", "tokens": tokens, "stop": False}
        return fields | {"completion_probabilities": logprob_entries(self.service, logprobs)} if logprobs else fields

    def _outcome(self, choice: Choice) -> Json:
        result, usage, request = choice.reply.result(), choice.usage, choice.reply.request
        settings = vars(request.sampling) | {"n_predict": request.max_tokens, "seed": self.options.seed}
        return {
            "generation_settings": settings,
            "model": self.service.name,
            "stop": True,
            "stop_type": "word" if result.stop_string else "eos" if result.finish_reason == "stop" else "limit",
            "stopping_word": result.stop_string or "",
            "truncated": result.finish_reason == "context",
            "has_new_line": "\n" in (result.text or ""),
            "tokens_evaluated": usage.prompt,
            "tokens_predicted": usage.generated,
            "timings": usage.timings(),
        }

    def whole(self, job: Job) -> Any:
        answers = []
        for choice in job.choices:
            result = choice.reply.result()
            tokens = result.tokens if self._return_tokens else []
            answers.append(self._part(choice, result.text, tokens, result.logprobs) | self._outcome(choice))
        return answers if answers[1:] else answers[0]

    def delta(self, choice: Choice, piece: Piece) -> bytes:
        return (
            event(self._part(choice, piece.text, piece.tokens, piece.logprobs)) if piece.tokens or piece.text else b""
        )

    def ending(self, choice: Choice) -> bytes:
        return event(self._part(choice, "", [], []) | self._outcome(choice))
