"""How many prompt tokens a step reads while other requests wait, and whether short prompts share a pass."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tritonkern.engine.plan import MICRO_BATCHES

PAUSE_SECONDS = 0.1
# A shorter pass wastes most of its time, so on a slow device the pause is longer.
LEAST_TOKENS = MICRO_BATCHES[-1]


class PassTimes(NamedTuple):
    """The seconds of the shortest and the longest graph's pass, and the host's to launch a pass with no graph."""

    lengths: Sequence[int]
    graph_seconds: Sequence[float]
    launch_seconds: float


class PrefillPace:
    """The budget follows the last pass's speed, so it shrinks as a prompt's attention grows."""

    def __init__(self) -> None:
        self.budget = 2 * LEAST_TOKENS
        self.times: PassTimes | None = None

    def prefers_graphs(self, lengths: Sequence[int]) -> bool:
        """Whether prompts in their own graphs end, on average, before the host could launch a shared pass."""
        if not self.times or max(lengths) > self.times.lengths[-1]:
            return False
        ends = accumulate(np.interp(lengths, self.times.lengths, self.times.graph_seconds))
        return sum(ends) < len(lengths) * self.times.launch_seconds

    def note(self, tokens: int, seconds: float) -> None:
        if tokens >= LEAST_TOKENS:
            self.budget = max(int(tokens * PAUSE_SECONDS / max(seconds, 1e-6)) // LEAST_TOKENS, 1) * LEAST_TOKENS
