"""What a call returns: a whole reply, or its pieces as they arrive."""

from dataclasses import dataclass, field

from tritonkern.engine.request import Logprob
from tritonkern.text.messages import ToolCall


@dataclass(frozen=True)
class Generation:
    """`tokens` are the new ids, without the stop token; `text` is None for a file with no tokenizer.

    `reasoning`, `content` and `tool_calls` are the parts of `text`. `finish_reason` is "stop", "length" (max_tokens) or
    "context". `time_to_first_token` is in seconds, and `tokens_per_second` counts the tokens after the first; each is
    None where there were too few tokens. `cached_tokens` of the prompt were already in the cache.
    """

    tokens: list[int]
    text: str | None
    finish_reason: str
    prompt_tokens: int
    time_to_first_token: float | None
    tokens_per_second: float | None
    drafts_made: int = 0
    drafts_accepted: int = 0
    cached_tokens: int = 0
    reasoning: str = ""
    content: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprob] | None = None
    prompt_logprobs: list[Logprob] | None = None
    stop_string: str | None = None


@dataclass(slots=True)
class Piece:
    """What one token adds to each field of the `Generation`. The last piece has the `result`, and may have no token."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    result: Generation | None = None
