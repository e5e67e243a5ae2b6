"""Runs the checks on each device, and keeps the report on disk as it goes, since a bad kernel can kill the process."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from tritonkern.files.model_file import ModelFile
from tritonkern.runtime.discovery import choose_device
from tritonkern.timing.pp import describe_device
from tritonkern.validation.cases import QUICK, TINY
from tritonkern.validation.check.baseline import Baseline, model_digest
from tritonkern.validation.check.model_checks import ModelChecks
from tritonkern.validation.check.op_checks import check_driver, check_ops
from tritonkern.validation.check.report import FAIL, PASS, SKIP, Report, Result, at_most, attempt, software
from tritonkern.validation.health import MAX_CELSIUS, Health, TooHotError

# A larger model takes minutes in the references.
REFERENCE_BYTES = 2 << 30


@dataclass
class Gate:
    """`skipped` names groups of checks: "ops", or any of MODEL_CHECKS. `made` is a baseline, if one was wanted.

    The model is checked on each device, or once, `split` over those given, and then listed under the last of them.
    """

    file: ModelFile | None = None
    baseline: Baseline | None = None
    force_reference: bool = False
    wants_baseline: bool = False
    needle_tokens: int = 8192
    everything: bool = False
    skipped: Collection[str] = ()
    max_celsius: float = MAX_CELSIUS
    kv_cache: str | None = None
    split: Sequence[torch.device] = ()
    made: Baseline | None = None

    def run(self, devices: list[torch.device], path: Path) -> Report:
        report = Report(software() | ({"model": self.file.name} if self.file else {}))
        if self.file and self.kv_cache:
            report.setting["KV cache"] = self.kv_cache
        if self.split:
            report.setting["split over"] = ", ".join(map(str, self.split))
        if self.skipped:
            report.setting["skipped"] = ", ".join(self.skipped)
        report.write(path)
        for device in devices:
            results = report.devices[f"{device}: {_description(device)}"] = []
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                for result in self._watched(device):
                    results.append(result)
                    report.write(path)
        report.finished = True
        report.write(path)
        return report

    def _watched(self, device: torch.device) -> Iterator[Result]:
        health, status, note = Health(device, self.max_celsius), PASS, ""
        try:
            health.watch()
            for result in attempt("start", partial(self._checks, device)):
                yield result
                health.watch()
        except TooHotError as error:
            status, note = FAIL, str(error)
        if health.hottest is None:
            status, note = SKIP, "no sensor can be read"
        yield Result("highest temperature, C", status, health.hottest, float(self.max_celsius), note)
        if (resets := health.resets()) is None:
            yield Result("driver resets", SKIP, note="no kernel log can be read")
        else:
            yield at_most("driver resets", resets, 0)

    def _checks(self, device: torch.device) -> Iterator[Result]:
        choose_device(device)  # raises if torch has no code for this GPU
        if self.file and (not self.split or device == self.split[-1]):
            yield from attempt("load", partial(self._model, self.file, device))
        if "ops" not in self.skipped:
            if device.type == "cuda":
                yield from attempt("copies and graphs", partial(check_driver, device))
            yield from check_ops(device, QUICK if device.type == "cuda" else TINY, self.everything)

    def _model(self, file: ModelFile, device: torch.device) -> Iterator[Result]:
        is_small = sum(info.nbytes for info in file.tensors.values()) <= REFERENCE_BYTES
        settings = self.baseline, self.force_reference or is_small, self.needle_tokens, self.kv_cache
        checks = ModelChecks(file, self.split or device, *settings)
        yield from checks.run(self.skipped)
        if self.wants_baseline and checks.predictions and not self.made:
            self.made = Baseline(model_digest(file), _description(device), checks.predictions, checks.answered)


def _description(device: torch.device) -> str:
    return "{name}, {backend}".format_map(describe_device(device))
