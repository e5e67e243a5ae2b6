"""The search for a matmul's tile and split: from the default, step to the fastest neighbour until none is faster."""

import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from triton.runtime.errors import OutOfResources

from tritonkern.mmq.tiles import SLICE_K, choose
from tritonkern.runtime.device import device_props
from tritonkern.runtime.tuning import TILE_FIELDS, Tuned, read_tuning, write_tuning
from tritonkern.validation.tune.jobs import TuningJob
from tritonkern.validation.tune.screening import Screen
from tritonkern.validation.tune.trials import DEFAULT, Trial, TrialWeights

# A smaller gain may be noise. A winner may be this much slower at the other token counts that it serves.
LEAST_GAIN, MOST_LOSS = 1.03, 1.1
FINALISTS = 2
MAX_ACCUMULATORS = 256  # in a thread's registers


def _starting_point(trial: Trial, start: Tuned) -> Tuned:
    """With every field spelled out that the job may change."""
    tile, split = trial.choice(start)
    fields = {name: getattr(tile, name) for name in TILE_FIELDS}
    if trial.gemm.experts or trial.weights.job.decoding:
        del fields["block_m"]
    return Tuned(fields, split.split_k or int(split.stream_k_programs == trial.props.num_cus * tile.occupancy))


def neighbours(trial: Trial, around: Tuned) -> list[Tuned]:
    """One change each: a size halved or doubled, alone or with the warps that share it, a stage, or the split."""
    tile, decoding = around.tile, trial.weights.job.decoding
    scaled = [
        ("block_n",),
        ("block_k",),
        ("block_m",),
        ("num_warps",),
        ("block_n", "num_warps"),
        ("block_m", "num_warps"),
    ]
    if tile["sliced_k"]:
        scaled = [("block_n",), ("block_k",), ("sliced_k", "num_warps"), ("sliced_k", "num_warps", "block_k")]
    changes = [
        {name: int(tile[name] * factor) for name in names}
        for names in scaled
        for factor in (0.5, 2)
        if tile.keys() >= set(names)
    ]
    stepped = ("num_stages", "occupancy") if around.split == 1 else ("num_stages",)
    changes += [{name: tile[name] + step} for name in stepped for step in (-1, 1)]
    if not tile["sliced_k"]:
        changes.append({"row_run": 1 if tile["row_run"] > 1 else 16})
    if decoding:
        sliced = {"sliced_k": 4, "num_warps": 4, "block_k": 4 * SLICE_K, "block_n": 32, "row_run": 16}
        changes.append(
            {"sliced_k": 0, "num_warps": 4, "block_k": SLICE_K, "block_n": 64} if tile["sliced_k"] else sliced
        )
    # Stream-K depends on the number of tiles, so in decoding only split-K is sure to be batch-invariant.
    splits = (0, 2, 3, 4, 8) if decoding else (0, 1)
    near = [Tuned(tile | change, around.split) for change in changes] + [Tuned(tile, split) for split in splits]
    return [each for each in near if each != around and _is_sound(trial, each)]


def _is_sound(trial: Trial, candidate: Tuned) -> bool:
    if any(value not in TILE_FIELDS[name] for name, value in candidate.tile.items()):
        return False
    tile, _ = trial.choice(candidate)
    accumulators = tile.block_m * tile.block_n * max(tile.sliced_k, 1) // (tile.num_warps * trial.props.warp_size)
    steps = trial.gemm.k // tile.block_k
    return accumulators <= MAX_ACCUMULATORS and tile.block_k >= tile.sliced_k * SLICE_K and steps >= candidate.split


class SearchOutcome(NamedTuple):
    """`tried` candidates were timed; `unusable` ones did not compile or fit, and `wrong` ones gave another result."""

    job: TuningJob
    tuned: Tuned
    default_seconds: float
    tried: int
    unusable: int
    wrong: int


class Strategy(NamedTuple):
    """How a search measures a candidate, and which ones it tries next."""

    trial: type[Trial] = Trial
    neighbours: Callable[[Trial, Tuned], list[Tuned]] = neighbours


_MEASURING = Strategy()


class _Search:
    """One job. `pause` is called between candidates, and may raise to end it."""

    def __init__(
        self,
        job: TuningJob,
        device: torch.device,
        screen: Screen | None,
        pause: Callable[[], object],
        strategy: Strategy,
    ) -> None:
        self.job, self.screen, self.pause, self.strategy = job, screen, pause, strategy
        self.weights = TrialWeights(job, device)
        self.seen: list[Tuned] = []
        self.timed: list[tuple[float, Tuned]] = []
        self.unusable = self.wrong = 0

    def run(self, start: Tuned, deadline: float) -> SearchOutcome:
        """`start` is where an unfinished search got to."""
        trial = self.strategy.trial(self.weights, self.job.gemm.tokens)
        best, best_seconds = _starting_point(trial, start), math.inf
        candidates = [best, *self.strategy.neighbours(trial, best)]
        while True:
            self._try(trial, candidates)
            self.timed.sort(key=lambda each: each[0])
            if self.timed and self.timed[0][0] * LEAST_GAIN <= best_seconds:
                best_seconds, best = self.timed[0]
            candidates = [each for each in self.strategy.neighbours(trial, best) if each not in self.seen]
            if not candidates or time.monotonic() > deadline:
                break
        trial.is_right(DEFAULT)  # raises if the reference disagrees
        default_seconds, winner = trial.seconds(DEFAULT), DEFAULT
        del trial
        for seconds, finalist in self.timed[:FINALISTS]:
            if seconds * LEAST_GAIN <= default_seconds and (gain := self._confirm(finalist)):
                winner = finalist._replace(gain=round(gain, 3))
                break
        counts = len(self.timed), self.unusable, self.wrong
        return SearchOutcome(self.job, winner._replace(finished=not candidates), default_seconds, *counts)

    def _usable(self, pairs: list[tuple[Trial, Tuned]]) -> list[bool]:
        if self.screen is None:
            return [True] * len(pairs)
        # The defaults are compiled alongside. They are used as they are, whatever the screen says of them.
        defaults = [(trial, DEFAULT) for trial in dict.fromkeys(trial for trial, _ in pairs)]
        return self.screen.usable([trial.launches(each) for trial, each in pairs + defaults])[: len(pairs)]

    def _passes(self, trial: Trial, candidate: Tuned) -> bool:
        self.pause()
        try:
            right = trial.is_right(candidate)
        except OutOfResources:  # registers for so many threads, which only the driver knows
            self.unusable += 1
            return False
        self.wrong += not right
        return right

    def _try(self, trial: Trial, candidates: list[Tuned]) -> None:
        self.seen += candidates
        for candidate, usable in zip(candidates, self._usable([(trial, each) for each in candidates]), strict=True):
            self.unusable += not usable
            if usable and self._passes(trial, candidate):
                self.timed.append((trial.seconds(candidate), candidate))

    def _confirm(self, candidate: Tuned) -> float | None:
        """Its gain, timed afresh, if it is right and not slow at every count that it would serve."""
        trials = [self.strategy.trial(self.weights, tokens) for tokens in self.job.counts]
        logits = self.strategy.trial(self.weights, self.job.counts[0], torch.float32)
        if not all(self._usable([(trial, candidate) for trial in (*trials, logits)])):
            self.unusable += 1
            return None
        if not all(self._passes(trial, candidate) for trial in (*trials, logits)):
            return None
        if self.job.decoding and not self._is_batch_invariant(trials, candidate):
            self.wrong += 1
            return None
        gains = {trial.gemm.tokens: trial.gain(candidate) for trial in trials}
        gain = gains[self.job.gemm.tokens]
        return gain if gain >= LEAST_GAIN and min(gains.values()) * MOST_LOSS >= 1 else None

    def _is_batch_invariant(self, trials: list[Trial], candidate: Tuned) -> bool:
        *smaller, largest = (trial.result(candidate) for trial in trials)
        return all(torch.equal(each, largest[: len(each)]) for each in smaller)


def pending(jobs: list[TuningJob], device: torch.device) -> list[TuningJob]:
    """A job that was begun and not finished goes last, so one that crashes the driver cannot hold up the others."""
    entries = read_tuning(device_props(device))
    unfinished = [job for job in jobs if not entries.get(job.key, DEFAULT).finished]
    return sorted(unfinished, key=lambda job: job.key in entries)


def tune(
    jobs: list[TuningJob],
    device: torch.device,
    budget: float,
    pause: Callable[[], object],
    strategy: Strategy = _MEASURING,
) -> Iterator[SearchOutcome]:
    """Store each job's result as it comes. After `budget` seconds, the round in hand is the last."""
    props, deadline = device_props(device), time.monotonic() + budget
    screen = Screen(props) if device.type == "cuda" else None

    def store(job: TuningJob, tuned: Tuned) -> None:
        write_tuning(props, {job.key: tuned})
        choose.cache_clear()

    for job in jobs:
        pause()
        start = read_tuning(props).get(job.key, DEFAULT)
        store(job, start)
        outcome = _Search(job, device, screen, pause, strategy).run(start, deadline)
        store(job, outcome.tuned)
        yield outcome
        if time.monotonic() > deadline:
            return
