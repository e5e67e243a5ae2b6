"""What the sampler knows of each token of the vocabulary, for the request in each slot."""

from collections.abc import Sequence

import numpy as np
import torch

from tritonkern.engine.request import Request
from tritonkern.ref.verify import FORBIDDEN, LEAST_LOGIT
from tritonkern.runtime.copies import copy_from_host


class TokenTables:
    """`stops`, `seen` and `bias` are [slots, V], as `commit_tokens` and `process_logits` read them."""

    def __init__(self, slots: int, vocabulary: int, device: torch.device) -> None:
        self.stops, self.seen, self.bias = (
            torch.zeros(slots, vocabulary, dtype=dtype, device=device)
            for dtype in (torch.uint8, torch.int32, torch.float32)
        )
        # What each slot's rows hold, since most requests have the last one's.
        self._stop_tokens: list[frozenset[int]] = [frozenset()] * slots
        self._biases: list[dict[int, float]] = [{}] * slots

    def assign(self, slot: int, request: Request, tokens: Sequence[int]) -> None:
        """`tokens` are the prompt, and after a preemption the reply so far. Without a penalty `seen` has no effect."""
        size = self.stops.shape[1]
        if (stop_tokens := frozenset(request.stop_tokens)) != self._stop_tokens[slot]:
            stops = np.zeros(size, np.uint8)
            stops[[token for token in stop_tokens if 0 <= token < size]] = 1
            copy_from_host(self.stops[slot], stops)
            self._stop_tokens[slot] = stop_tokens
        if (biases := dict(request.sampling.logit_bias or {})) != self._biases[slot]:
            bias = np.zeros(size, np.float32)
            bias[list(biases)] = np.clip(list(biases.values()), LEAST_LOGIT, -FORBIDDEN)
            copy_from_host(self.bias[slot], bias)
            self._biases[slot] = biases
        if request.sampling.penalized:
            seen, (prompt, reply) = np.zeros(size, np.int32), np.split(np.array(tokens), [len(request.prompt)])
            seen[prompt] = 1
            np.add.at(seen, reply, 2)
            copy_from_host(self.seen[slot], seen)
