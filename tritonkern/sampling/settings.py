"""Sampling settings and seeds, in the form that the kernels read from the device."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tritonkern.runtime.checks import as_integer, as_number

# Temperatures are held within this factor of 1, so that they and their inverses times a logit fit float32.
TEMPERATURE_RANGE = 1e20
# 2^64 over the golden ratio, as an int64. The rows' seeds are this far apart, so nearby seeds share no row.
ROW_SPACING = 0x9E3779B97F4A7C15 - 2**64
PENALTIES = "repetition_penalty", "presence_penalty", "frequency_penalty"
MAX_PENALTY = 1000


def _as_bias(name: str, bias: Any) -> dict[int, float]:
    if bias is not None and not isinstance(bias, Mapping):
        raise TypeError(f"{name} must be a dict from token ids to numbers, not {type(bias).__name__}")
    items = (bias or {}).items()
    plain = {as_integer(f"a key of {name}", token): as_number(f"a value of {name}", value) for token, value in items}
    if wrong := [token for token, value in plain.items() if not value < math.inf]:
        raise ValueError(f"{name}[{wrong[0]}] is {plain[wrong[0]]}; expected a finite number, or -inf to ban the token")
    return plain


@dataclass(frozen=True)
class Sampling:
    """The penalties and `logit_bias` apply first. Temperature 0 is then greedy.

    Otherwise the temperature applies next, then top-k (0 is off), top-p and min-p.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None

    def __post_init__(self) -> None:
        for name in ("temperature", "top_k", "top_p", "min_p", *PENALTIES):
            self._convert(name, as_integer if name == "top_k" else as_number)
        self._convert("logit_bias", _as_bias)
        for name, valid, expected in (
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", self.top_k >= 0, "a whole number, or 0 for no limit"),
            ("top_p", 0 < self.top_p <= 1, "more than 0 and at most 1"),
            ("min_p", 0 <= self.min_p <= 1, "0 to 1"),
            ("repetition_penalty", 1 / MAX_PENALTY <= self.repetition_penalty <= MAX_PENALTY, "0.001 to 1,000"),
            ("presence_penalty", abs(self.presence_penalty) <= MAX_PENALTY, "-1,000 to 1,000"),
            ("frequency_penalty", abs(self.frequency_penalty) <= MAX_PENALTY, "-1,000 to 1,000"),
        ):
            if not valid:
                raise ValueError(f"{name} is {getattr(self, name)!r}; expected {expected}")

    def _convert(self, name: str, convert: Callable[[str, Any], object]) -> None:
        """Replace a field by its plain Python value, so that a tensor or a NumPy scalar acts as the number it holds."""
        object.__setattr__(self, name, convert(name, getattr(self, name)))

    @property
    def greedy(self) -> bool:
        return self.temperature < 1 / TEMPERATURE_RANGE

    @property
    def filtered(self) -> bool:
        return not self.greedy and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)

    @property
    def penalized(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)

    def row(self) -> tuple[float, ...]:
        """As the kernels read it: the temperature, top-k, top-p, min-p and the three penalties."""
        chosen = min(self.temperature, TEMPERATURE_RANGE), min(self.top_k, 2**24), self.top_p, self.min_p
        return *((0, 0, 1, 0) if self.greedy else chosen), *(getattr(self, name) for name in PENALTIES)


def request_seed(seed: int | None, index: int) -> int:
    """The int64 seed of a call's prompt number `index`. With None it comes from torch's generator."""
    if seed is None:
        return int(torch.randint(2**62, (), device="cpu"))
    return (as_integer("seed", seed) + index * ROW_SPACING + 2**63) % 2**64 - 2**63


def row_seeds(seed: int | None, rows: int, device: torch.device) -> Tensor:
    """`request_seed` for each row, made on the device. With None they come from that device's torch generator."""
    if seed is None:
        return torch.randint(2**62, (rows,), device=device)
    return torch.arange(rows, device=device) * ROW_SPACING + request_seed(seed, 0)
