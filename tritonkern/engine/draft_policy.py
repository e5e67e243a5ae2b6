"""Chooses how many tokens to draft and with what, from the acceptance seen and the time that steps have taken."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from tritonkern.mmq.tiles import DECODE_TOKENS

# Each length has its own graphs. Between the longer ones, speed differs by too little to pay for more.
LENGTHS = (0, 1, 2, 3, 5, 7, 11)
HEAD_PRIOR = 0.77
# A prior counts as this many drafts.
PRIOR_WEIGHT = 1.3
# What is left of the evidence after each draft, or each step without one. As it decays, drafting is tried again.
MEMORY = 0.985
# Times change with the sequences' lengths, so after this many steps each shape is timed again.
STEPS_REMEMBERED = 2000
# A lookup needs the last step's tokens, so the device waits about this long for the host.
LOOKUP_SECONDS = 2e-4


class Acceptance:
    """The chance that a draft is right, given that those before it were."""

    def __init__(self, prior: float) -> None:
        self._prior, self._accepted, self._tried = prior, 0.0, 0.0

    @property
    def chance(self) -> float:
        return (self._accepted + self._prior * PRIOR_WEIGHT) / (self._tried + PRIOR_WEIGHT)

    def note(self, length: int, accepted: int, requests: int = 1) -> None:
        """What a step gave one of its `requests`. Drafts after the first that was rejected tell nothing."""
        tried = min(accepted + 1, length)
        decay = MEMORY ** (tried or 1 / requests)
        self._accepted, self._tried = self._accepted * decay + accepted, self._tried * decay + tried


class StepShape(NamedTuple):
    """A decode step verifies `drafts` tokens in each of `batch` rows, after running the head if it `uses_head`."""

    batch: int
    drafts: int
    uses_head: bool


class DraftPolicy:
    """With acceptance p, n drafts give 1 + p + ... + p^n tokens. It takes the shape with the most tokens a second.

    A step costs the least that it has lately, or failing that ever: an estimate that is too low is soon tried and
    corrected.
    """

    def __init__(self, most: int) -> None:
        self.most = most
        self._least_ever: dict[StepShape, float] = {}
        self.begin()

    def begin(self) -> None:
        """The engine has been idle, so what it has seen says little of the next requests."""
        self.head, self._steps = Acceptance(HEAD_PRIOR), 0
        self._least_lately: dict[StepShape, float] = {}

    def longest(self, batch: int) -> int:
        """The verifying pass must stay on the batch-invariant kernels."""
        return min(self.most, DECODE_TOKENS // batch - 1)

    def lengths(self, batch: int) -> list[int]:
        return sorted({min(length, self.longest(batch)) for length in (*LENGTHS, self.most)})

    def choose(
        self, batch: int, lookups: Sequence[Sequence[float] | None], has_head: bool, fixed: int | None = None
    ) -> tuple[StepShape, list[int]]:
        """`lookups` has each request's expected tokens by length. Also returns the rows that draft by lookup."""
        lengths = self.lengths(batch) if fixed is None else [min(fixed, self.longest(batch))]
        matching = {row: each for row, each in enumerate(lookups) if each}
        by_head = list(accumulate(self.head.chance**index for index in range(lengths[-1] + 1)))
        choices = []
        for uses_head in (False, True)[: 1 + has_head]:
            seconds = 1e-9
            for length in lengths if uses_head or matching or not has_head else lengths[: not lengths[0]]:
                shape, others = StepShape(batch, length, uses_head and length > 0), by_head[length * uses_head]
                # A length that was never timed is taken to cost what the one before it does.
                seconds = self._least_lately.get(shape, self._least_ever.get(shape, seconds))
                rows = [row for row, each in matching.items() if each[length] > others]
                if rows or shape.uses_head or length == lengths[0]:
                    tokens = others * (len(lookups) - len(rows)) + sum(matching[row][length] for row in rows)
                    choices.append((tokens / (seconds + LOOKUP_SECONDS * bool(rows)), shape, rows))
        return max(choices, key=lambda choice: choice[0])[1:]

    def note_time(self, shape: StepShape, seconds: float) -> None:
        self._steps += 1
        if self._steps % STEPS_REMEMBERED == 0:
            self._least_lately.clear()
        for least in (self._least_lately, self._least_ever):
            least[shape] = min(seconds, least.get(shape, seconds))
