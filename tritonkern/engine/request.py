"""What goes into the engine and what comes out. Both hold token ids; text is the model's business."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from tritonkern.sampling.settings import Sampling

if TYPE_CHECKING:
    from tritonkern.engine.decode_step import Drafter

MAX_LOGPROBS = 20


class Constraint(Protocol):
    """A grammar's state for one reply."""

    def fill_masks(self, masks: np.ndarray, drafts: Sequence[int]) -> None:
        """Write what may follow drafts[:j] to row j of `masks`, int32 [len(drafts) + 1, ceil(vocabulary / 32)].

        Token t is bit t % 32 of word t // 32. The state is left alone, as are rows after a forbidden draft.
        """

    def advance(self, token: int) -> bool:
        """Take a token of the reply, never a stop token. True if nothing more may follow."""


@dataclass(frozen=True, eq=False)
class Request:
    """One prompt to continue. With `max_tokens=0` it is only read, for its log-probabilities, logits or prefix."""

    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    stop_tokens: Collection[int] = ()
    constraint: Constraint | None = None
    # How many of the likeliest tokens to report beside each one's own log-probability.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    # Gets a position and the prompt's logits [n, V] from there, piece by piece. It runs inside the engine's step.
    on_logits: Callable[[int, Tensor], object] | None = None

    # Whether it reuses and leaves cached prefixes. A state is also saved after each of `boundaries` prompt tokens.
    cache_prompt: bool = False
    boundaries: Sequence[int] = ()
    # Whether its prompt may share passes, be cut by the load, and be read again. Each can change a result's last bits.
    share_passes: bool = False

    lookup: bool = False
    draft_length: int | None = None
    # None is the model's own. A drafter knows the request by `index`.
    drafter: "Drafter | None" = None
    index: int = 0

    @cached_property
    def ids(self) -> np.ndarray:
        """The prompt, converted once. A long list takes as long to walk as a cached prompt takes to answer."""
        try:
            return np.fromiter(self.prompt, np.int64, len(self.prompt))
        except OverflowError:
            raise ValueError(f"token id {max(self.prompt, key=abs)} is outside the vocabulary") from None


class Logprob(NamedTuple):
    """A token's log-probability under the model's raw logits, and the `top` (token, log-probability) pairs there."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


@dataclass
class Output:
    """What one step added to a request. Its last output has a `finish_reason`: "stop", "length", "context" or "error".

    `tokens` leave out the `stop_token`. `prompt_logprobs` start at the prompt's second token. `cached_tokens` is a
    total; `drafted` and `accepted` count this step's drafts.
    """

    request: Request
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    cached_tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    finish_reason: str | None = None
    stop_token: int | None = None
    error: Exception | None = None


class EngineStats(NamedTuple):
    """For metrics. `used_tokens` of the KV pool's `pool_tokens` belong to running requests."""

    running: int
    waiting: int
    used_tokens: int
    pool_tokens: int
