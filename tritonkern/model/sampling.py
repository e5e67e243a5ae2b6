"""Choosing the next token from logits, on the device."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    """Temperature 0 is greedy. Otherwise the temperature applies first, then top-k (0 is off), top-p and min-p."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def __post_init__(self) -> None:
        for name, valid, expected in (
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", isinstance(self.top_k, int) and self.top_k >= 0, "a whole number, or 0 for no limit"),
            ("top_p", 0 < self.top_p <= 1, "more than 0 and at most 1"),
            ("min_p", 0 <= self.min_p <= 1, "0 to 1"),
        ):
            if not valid:
                raise ValueError(f"{name} is {getattr(self, name)!r}; expected {expected}")

    def choose(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        """[..., V] -> token ids [...]."""
        if self.temperature < torch.finfo(logits.dtype).tiny:
            return logits.argmax(-1)
        # Relative to the likeliest token, which has a weight of 1.
        weights = ((logits - logits.amax(-1, keepdim=True)) / self.temperature).exp()
        ids = None
        if self.top_k or self.top_p < 1:
            weights, ids = weights.topk(min(self.top_k or weights.shape[-1], weights.shape[-1]))
        if self.top_p < 1:
            before = weights.cumsum(-1) - weights
            weights = weights * (before < self.top_p * weights.sum(-1, keepdim=True))
        if self.min_p:
            weights = weights * (weights >= self.min_p)
        # Of exponential clocks that run at these rates, each rings first in proportion to its rate.
        clocks = torch.empty_like(weights).exponential_(generator=generator)
        chosen = (weights / clocks.clamp_(min=torch.finfo(clocks.dtype).tiny)).argmax(-1)
        return chosen if ids is None else ids.gather(-1, chosen[..., None])[..., 0]
