"""How many prompt tokens a step may read while other requests wait for their next token."""

from tritonkern.engine.plan import MICRO_BATCHES

PAUSE_SECONDS = 0.1
# A shorter pass wastes most of its time, so on a slow device the pause is longer.
LEAST_TOKENS = MICRO_BATCHES[-1]


class PrefillPace:
    """The budget follows the last pass's speed, so it shrinks as a prompt's attention grows."""

    def __init__(self) -> None:
        self.budget = 2 * LEAST_TOKENS

    def note(self, tokens: int, seconds: float) -> None:
        if tokens >= LEAST_TOKENS:
            self.budget = max(int(tokens * PAUSE_SECONDS / max(seconds, 1e-6)) // LEAST_TOKENS, 1) * LEAST_TOKENS
