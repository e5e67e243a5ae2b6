"""The generation benchmark: tokens a second, without MTP and with it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tritonkern.engine.decode_step import DecodeSteps, Drafter
from tritonkern.engine.engine import Engine
from tritonkern.engine.plan import Drafting
from tritonkern.engine.planner import DEFAULT_DRAFTS
from tritonkern.model.model import Model
from tritonkern.model.results import Generation
from tritonkern.timing.block_check import CheckError, check_blocks
from tritonkern.timing.pp import describe_device
from tritonkern.timing.statistics import summarise

# Raised when a field of the report changes its meaning or goes away.
REPORT_FORMAT = 1


@dataclass(frozen=True)
class DecodeWorkload:
    """Each of `acceptances` is a run with MTP: with a ScriptedDrafter, or for None with the head's own tokens."""

    prompt: Sequence[int]
    tokens: int
    acceptances: Sequence[float | None]
    repetitions: int
    warm_ups: int
    batch: int = 1
    draft_length: int | None = None


class ScriptedDrafter(Drafter):
    """Runs the real head, then replaces its tokens with known replies. Each is right with probability `acceptance`.

    A random head predicts nothing, so this is how a model with random weights shows the speed of a real one.
    """

    def __init__(
        self,
        model: Model,
        prompts: Sequence[Sequence[int]],
        replies: Sequence[Sequence[int]],
        acceptance: float,
        seed: int = 0,
    ) -> None:
        sequences = [torch.tensor([*prompt, *reply]) for prompt, reply in zip(prompts, replies, strict=True)]
        right = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)
        spoiled = torch.rand(right.shape, generator=torch.Generator().manual_seed(seed)) >= acceptance
        self.scripts = ((right + spoiled) % model.vocabulary).to(model.device)
        self._by_slot = self.scripts.new_zeros((model.engine.plan.slots, right.shape[1]))
        self._offsets = torch.arange(model.engine.plan.drafting.drafts, device=model.device)

    def begin(self, prompt: int, slot: int) -> None:
        self._by_slot[slot] = self.scripts[prompt]

    def draft(self, steps: DecodeSteps, batch: int, length: int) -> None:
        super().draft(steps, batch, length)
        offsets = (steps.positions[:batch, None] + self._offsets[:length]).clamp_(max=self.scripts.shape[1] - 1)
        steps.drafts[:batch, :length] = self._by_slot[:batch].gather(1, offsets)


def without_mtp(model: Model) -> Model:
    """The model as if loaded with `mtp=False`. It shares the weights, and has a cache of its own."""
    if not model.engine.plan.drafting.drafts:
        return model
    plan = replace(model.engine.plan, drafting=Drafting("MTP was turned off"))
    return Model(model.name, Engine(model.engine.decoder.with_head(None), plan), model.tokenizer, {})


def _rate(results: list[Generation]) -> float:
    """Of all the replies' tokens after their first, from when the first reply starts until the last ends."""
    starts, counts = [each.time_to_first_token or 0.0 for each in results], [len(each.tokens) - 1 for each in results]
    rates = [each.tokens_per_second or math.inf for each in results]
    ends = [start + count / rate for start, count, rate in zip(starts, counts, rates, strict=True)]
    return sum(counts) / (max(ends) - min(starts))


def _summary(runs: list[list[Generation]], mtp: bool, acceptance: float | None) -> dict[str, Any]:
    results = [each for run in runs for each in run]
    return {
        "mtp": mtp,
        "acceptance": acceptance,
        "tokens_per_second": summarise(list(map(_rate, runs)))._asdict(),
        "time_to_first_token": summarise([run[0].time_to_first_token or 0.0 for run in runs])._asdict(),
        "drafts_made": sum(each.drafts_made for each in results),
        "drafts_accepted": sum(each.drafts_accepted for each in results),
    }


def measure(model: Model, workload: DecodeWorkload) -> dict[str, Any]:
    """Check the blocks, then time greedy replies. Raises CheckError, and returns no speed, if two replies differ."""
    checks = check_blocks(model.engine.decoder, [DEFAULT_DRAFTS + 1], decoding=True)
    plain, prompts = without_mtp(model), [workload.prompt] * workload.batch
    expected = [result.tokens for result in plain.generate_batch(prompts, workload.tokens, stop_tokens=())]

    def time(timed: Model, acceptance: float | None) -> dict[str, Any]:
        runs = []
        for seed in range(workload.warm_ups + workload.repetitions):
            drafter = Drafter() if acceptance is None else ScriptedDrafter(model, prompts, expected, acceptance, seed)
            length = workload.draft_length if timed.mtp else 0
            runs.append(
                timed.generate_batch(prompts, workload.tokens, stop_tokens=(), drafter=drafter, draft_length=length)
            )
            if [result.tokens for result in runs[-1]] != expected:
                raise CheckError(f"a run {'with' if timed.mtp else 'without'} MTP gave other tokens than the first run")
        return _summary(runs[workload.warm_ups :], timed.mtp, acceptance)

    return {
        "format": REPORT_FORMAT,
        "device": describe_device(model.device),
        "warm_ups": workload.warm_ups,
        "checks": [check._asdict() for check in checks],
        "prompt_tokens": len(workload.prompt),
        "tokens": workload.tokens,
        "batch": workload.batch,
        "results": [time(plain, None), *(time(model, acceptance) for acceptance in workload.acceptances)],
    }
