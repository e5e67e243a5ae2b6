"""Prompt-lookup drafts: what followed the last time that the sequence's own text ended as it does now."""

from array import array
from bisect import bisect_right

import numpy as np

from tritonkern.engine.draft_policy import Acceptance

# Acceptance is kept apart for matches from each of these lengths on, and starts at these chances.
MATCH_LENGTHS = (1, 2, 3, 5, 9)
PRIORS = (0.05, 0.3, 0.5, 0.7, 0.85)


class Lookup:
    """Follows a sequence's `tokens`. The last `_matched` of them also came just before index `_source`.

    Each new token shows whether the lookup was right, drafted or not, so the acceptance is learned at no cost.
    """

    def __init__(self, tokens: "array[int]") -> None:
        self.tokens = tokens
        self._source, self._matched, self._stale = 0, 0, True
        self._acceptances = [Acceptance(prior) for prior in PRIORS]

    def note(self, token: int) -> None:
        """Call this before `token` is appended."""
        is_right = bool(self._matched) and self.tokens[self._source] == token
        if self._matched:
            self._acceptance(self._matched).note(1, is_right)
        self._source += bool(self._matched)
        self._matched = self._matched + 1 if is_right else 0
        # A short match may have a longer rival.
        self._stale = self._matched < MATCH_LENGTHS[-1]

    def expected_tokens(self, most: int) -> list[float] | None:
        """What a step would give with 0 to `most` drafts, or None if nothing matches."""
        if self._stale:
            self._search()
        if not self._matched:
            return None
        expected, chance = [1.0], 1.0
        for index in range(most):
            chance *= self._acceptance(self._matched + index).chance
            expected.append(expected[-1] + chance)
        return expected

    def drafts(self, count: int) -> list[int]:
        """After `expected_tokens` has found a match. A source near the end repeats."""
        return (self.tokens[self._source : self._source + count].tolist() * count)[:count]

    def _acceptance(self, matched: int) -> Acceptance:
        return self._acceptances[bisect_right(MATCH_LENGTHS, matched) - 1]

    def _search(self) -> None:
        """The longest match. Of several, the first from the last source on, as after an edit, or else the latest."""
        tokens = np.frombuffer(self.tokens, np.int32)
        sources, self._matched, self._stale = np.flatnonzero(tokens[:-1] == tokens[-1]) + 1, 0, False
        best = sources
        while len(sources):
            best, self._matched = sources, self._matched + 1
            if self._matched == MATCH_LENGTHS[-1]:
                break
            sources = sources[sources > self._matched]
            sources = sources[tokens[sources - self._matched - 1] == tokens[-self._matched - 1]]
        if self._matched:
            self._source = int(best[min(int(best.searchsorted(self._source)), len(best) - 1)])
