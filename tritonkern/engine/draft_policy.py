"""Chooses how many tokens to draft, from the acceptance seen and the time that decode steps have taken."""

from tritonkern.mmq.tiles import DECODE_TOKENS

# Each length has its own graphs. Between the longer ones, speed differs by too little to pay for more.
LENGTHS = (0, 1, 2, 3, 5, 7, 11)
# A call starts as if this many drafts had been accepted of this many.
PRIOR_ACCEPTED, PRIOR_TRIED = 1.0, 1.3
# What is left of the evidence after each draft, or each step without one. As it decays, drafting is tried again.
MEMORY = 0.985


class DraftPolicy:
    """With acceptance p, n drafts give 1 + p + ... + p^n tokens. It takes the n with the most tokens a second.

    A step costs the least that it has in this call, or failing that in any: an estimate that is too low is soon
    tried and corrected.
    """

    def __init__(self, most: int) -> None:
        self.most = most
        self._least_ever: dict[tuple[int, int], float] = {}
        self.begin()

    def begin(self) -> None:
        self._accepted = self._tried = 0.0
        self._least_now: dict[tuple[int, int], float] = {}

    def longest(self, batch: int) -> int:
        """The verifying pass must stay on the batch-invariant kernels."""
        return min(self.most, DECODE_TOKENS // batch - 1)

    def lengths(self, batch: int) -> list[int]:
        return sorted({min(length, self.longest(batch)) for length in (*LENGTHS, self.most)})

    def choose(self, batch: int) -> int:
        chance = (self._accepted + PRIOR_ACCEPTED) / (self._tried + PRIOR_TRIED)
        rates, seconds = {}, 1e-9
        for length in self.lengths(batch):
            # A length that was never timed is taken to cost what the one before it does.
            seconds = self._least_now.get((batch, length), self._least_ever.get((batch, length), seconds))
            rates[length] = sum(chance**index for index in range(length + 1)) / seconds
        return max(rates, key=rates.__getitem__)

    def note_time(self, batch: int, length: int, seconds: float) -> None:
        for least in (self._least_now, self._least_ever):
            least[batch, length] = min(seconds, least.get((batch, length), seconds))

    def note_drafts(self, length: int, accepted: int, requests: int) -> None:
        """What a step gave one of its `requests`. Drafts after the first that was rejected tell nothing."""
        tried = min(accepted + 1, length)
        decay = MEMORY ** (tried or 1 / requests)
        self._accepted, self._tried = self._accepted * decay + accepted, self._tried * decay + tried
