"""Summaries of repeated measurements."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Summary(NamedTuple):
    """`deviation` is the sample standard deviation, None for one sample. Percentiles are Hyndman and Fan's type 7."""

    samples: int
    mean: float
    deviation: float | None
    p10: float
    median: float
    p90: float


def summarise(samples: Sequence[float]) -> Summary:
    if not samples:
        raise ValueError("there are no samples to summarise")
    deviation = float(np.std(samples, ddof=1)) if len(samples) > 1 else None
    p10, median, p90 = np.percentile(samples, (10, 50, 90), method="linear").tolist()
    return Summary(len(samples), float(np.mean(samples)), deviation, p10, median, p90)
